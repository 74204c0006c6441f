// Keeps the parts of a page fresh. The server has escaped all that it renders.

import "./forms.js";
import { drawCharts } from "./charts.js";
import { followLog } from "./log.js";
import { morph } from "./morph.js";
import { ask, askAgain, isOver, repeat } from "./polling.js";

const HOST_IS_AWAY = 503;
const followed = new WeakSet();

function keepFresh(part) {
  const isMain = !part.dataset.source;
  let shown = null;

  repeat(async () => {
    const [wasOver, query] = [isOver(), location.search];
    const answer = await ask(`${part.dataset.source || location.pathname}${query || "?"}&part`);
    const html = await answer.text();
    // The main part says that a host is away, and the others keep what they have.
    if (query === location.search && html !== shown && answer.status !== HOST_IS_AWAY) {
      morph(part, (shown = html));
      drawCharts(part);
      followParts();
    }
    return !part.isConnected || (!isMain && wasOver && answer.status === 200);
  }, Number(part.dataset.every));
}

function followParts() {
  for (const part of document.querySelectorAll("[data-source], [data-log]")) {
    if (followed.has(part)) continue;
    followed.add(part);
    (part.dataset.log ? followLog : keepFresh)(part);
  }
}

// Such a link changes only the query, and so the page stays where it is.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-in-place]");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  history.pushState(null, "", link.href);
  askAgain();
});
addEventListener("popstate", askAgain);

const root = document.documentElement;
root.dataset.theme = localStorage.theme ?? "";
document.getElementById("theme").addEventListener("click", () => {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = root.dataset.theme = (root.dataset.theme || usual) === "dark" ? "light" : "dark";
});

followParts();
