// The images that go with the next message, as data URLs.
import { $, add } from "./dom.js";
import { addImage } from "./turns.js";

let images = [];

export const attached = () => images;

export function setAttached(urls) {
  images = urls;
  $("attached").replaceChildren();
  urls.forEach((url, index) => {
    const button = Object.assign(add($("attached"), "button"), {
      type: "button",
      title: "Remove this image",
    });
    addImage(button, url);
    button.onclick = () => setAttached(images.filter((_, other) => other !== index));
  });
}

async function attach(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.result) setAttached([...images, reader.result]);
  }
}

$("attach").onclick = () => $("images").click();
$("images").onchange = async () => {
  await attach($("images").files);
  $("images").value = "";
};
$("text").onpaste = (event) => {
  if (!$("attach").hidden) attach(event.clipboardData.files);
};
