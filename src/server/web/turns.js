// Draws the conversation, and keeps its end in view.
import { $, add, addCode, addDetails } from "./dom.js";
import { markdown } from "./markdown.js";

export const callTitle = (calls, index) =>
  `${calls.length > 1 ? `call ${index + 1} of ${calls.length}` : "the call"} to ${calls[index].function.name}`;

export function addImage(parent, url) {
  return Object.assign(add(parent, "img"), { src: url, alt: "An attached image" });
}

function drawReply(article, turn) {
  if (turn.reasoning) add(article, "pre", turn.reasoning.trim(), "reasoning");
  if (turn.content) add(article, "div", "", "content").append(markdown(turn.content));
  turn.calls.forEach((call, index) => {
    const box = add(article, "div", "", "call");
    add(box, "small", callTitle(turn.calls, index), "title");
    add(box, "pre", call.function.arguments);
  });
  if (turn.error) add(article, "p", turn.error, "error");
  if (turn.note) add(article, "small", turn.note, "note");
  for (const [title, text] of turn.transcripts) addCode(addDetails(article, title), text);
}

export function drawTurn(turn, article = add($("turns"), "article", "", turn.role)) {
  article.replaceChildren();
  if (turn.role === "assistant") {
    drawReply(article, turn);
  } else {
    if (turn.title) add(article, "small", turn.title, "title");
    for (const url of turn.images) addImage(article, url);
    add(article, "pre", turn.content);
  }
  return article;
}

// The view follows new text until the user scrolls up, and again once they are back at the end.
let following = true;
let lastTop = 0;

export function followEnd() {
  following = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

$("scroller").onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = $("scroller");
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
};
// Opening a transcript must not carry it out of view.
$("turns").addEventListener("click", (event) => {
  if (event.target.closest("summary")) following = false;
});
const resizes = new ResizeObserver(() => following && followEnd());
resizes.observe($("turns"));
resizes.observe($("scroller"));
