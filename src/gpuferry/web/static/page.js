// Keeps the fragments of a page fresh. The server has escaped all that it renders.

import "./forms.js";
import { drawCharts } from "./charts.js";
import { followLog } from "./log.js";
import { morph } from "./morph.js";
import { ask, askAgain, isOver, repeat } from "./polling.js";

const HOST_IS_AWAY = 503;
const followed = new WeakSet();
let pictures = Promise.resolve();

function keepFresh(fragment) {
  const isMain = !fragment.dataset.source;
  let shown = null;

  repeat(async () => {
    const [wasOver, query] = [isOver(), location.search];
    const answer = await ask(`${fragment.dataset.source || location.pathname}${query || "?"}&fragment`);
    const html = await answer.text();
    // The main fragment says that a host is away, and the others keep what they have.
    if (query === location.search && html !== shown && (isMain || answer.status !== HOST_IS_AWAY)) {
      morph(fragment, (shown = html));
      drawCharts(fragment);
      loadPictures(fragment);
      followFragments();
    }
    return !fragment.isConnected || (!isMain && wasOver && answer.status === 200);
  }, Number(fragment.dataset.every));
}

/** One at a time, so that a host that hangs cannot take all of the browser's connections. */
function loadPictures(fragment) {
  for (const picture of fragment.querySelectorAll("img[data-src]:not([src])")) {
    pictures = pictures.then(async () => {
      if (picture.src || !picture.isConnected) return;
      picture.src = picture.dataset.src;
      await picture.decode().catch(() => {});
    });
  }
}

function followFragments() {
  for (const fragment of document.querySelectorAll("[data-source], [data-log]")) {
    if (followed.has(fragment)) continue;
    followed.add(fragment);
    (fragment.dataset.log ? followLog : keepFresh)(fragment);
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

followFragments();
