// Building the page. Everything is added as text, since much of it comes from a model.
export const $ = (id) => document.getElementById(id);

export function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

/** Shows the element with this text, or hides it if there is none. */
export function tell(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

export function addDetails(parent, title) {
  const details = add(parent, "details");
  add(details, "summary", title);
  return details;
}

export function addCode(parent, text) {
  const block = add(parent, "div", "", "code");
  const button = Object.assign(add(block, "button", "Copy"), { type: "button" });
  add(block, "pre", text);
  button.onclick = () => {
    // navigator.clipboard needs HTTPS, which a server on the local network seldom has.
    const put = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", put);
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", put);
    setTimeout(() => {
      button.textContent = "Copy";
    }, 1500);
  };
  return block;
}
