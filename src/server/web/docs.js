// The API explorer at /docs and /redoc.
import SwaggerUI from "swagger-ui-dist/swagger-ui-bundle.js";
import "./docs.css";
import { request, root } from "./api.js";
import { $ } from "./dom.js";
import { saved } from "./storage.js";

async function showExplorer() {
  const spec = await (await request("/openapi.json")).json();
  const explorer = SwaggerUI({
    dom_id: "#explorer",
    // The browser knows the path by which it came, even where a proxy has hidden it from the server.
    spec: { ...spec, servers: [{ url: root }] },
    tryItOutEnabled: true,
    defaultModelsExpandDepth: 0,
    validatorUrl: null,
    onComplete() {
      if (!saved.key) return;
      for (const scheme of Object.keys(spec.components.securitySchemes))
        explorer.preauthorizeApiKey(scheme, saved.key);
    },
  });
}

$("home").href = `${root}/`;
$("document").href = `${root}/openapi.json`;
showExplorer().catch((error) => {
  $("explorer").textContent = error.message;
});
