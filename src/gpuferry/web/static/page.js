// Keeps the parts of a page fresh, and sends its forms. The server has escaped all that it renders.

import { followLog } from "./log.js";
import { ask, isOver, repeat } from "./polling.js";

const base = document.body.dataset.base;
const status = document.getElementById("status");
const refreshers = [...document.querySelectorAll("[data-source]")].map(keepFresh);

function keepFresh(part) {
  let shown = null;
  let asked = 0;

  async function refresh() {
    const address = new URL(part.dataset.source || location.pathname, location.href);
    address.search = location.search;
    address.searchParams.set("part", "");
    const turn = ++asked;
    const wasOver = isOver();
    const answer = await ask(address);
    const html = await answer.text();
    if (turn === asked && html !== shown && !hasSelection(part)) replace(part, (shown = html));
    return wasOver && answer.status === 200;
  }

  repeat(refresh, Number(part.dataset.every));
  return refresh;
}

function hasSelection(part) {
  const selection = getSelection();
  return !selection.isCollapsed && part.contains(selection.anchorNode);
}

function replace(part, html) {
  const focused = part.contains(document.activeElement) && document.activeElement.id;
  const scrolled = [...part.querySelectorAll(".wide")].map((box) => [box.scrollLeft, box.scrollTop]);
  part.innerHTML = html;
  part.querySelectorAll(".wide").forEach((box, n) => box.scrollTo(...(scrolled[n] ?? [0, 0])));
  if (focused) (document.getElementById(focused) ?? document.getElementById("main")).focus({ preventScroll: true });
}

let fading;
function tell(text, isProblem) {
  status.textContent = text;
  status.className = isProblem ? "problem" : "note";
  clearTimeout(fading);
  if (!isProblem) fading = setTimeout(() => (status.textContent = ""), 10000);
}

let isSending = false;
document.addEventListener("submit", async (event) => {
  const form = event.target;
  event.preventDefault();
  if (form.method !== "post" || isSending) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  isSending = true;
  tell("Working on it");
  try {
    const body = JSON.stringify(Object.fromEntries(new FormData(form)));
    const answer = await (await ask(form.action, { method: "POST", body })).json();
    if (answer.go) return location.assign(base + answer.go);
    tell(answer.message ?? answer.error + (answer.hint ? `\nTry: ${answer.hint}` : ""), answer.error);
    refreshers[0]().catch(() => {}); // not awaited: a slow host must not hold up the next form
  } catch {
    tell("That got no answer. See the terminal in which ferry ui runs.", true);
  } finally {
    isSending = false;
  }
});

document.querySelectorAll("[data-narrows]").forEach((form) => {
  function narrow() {
    history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}`);
    refreshers[0]();
  }

  form.addEventListener("input", narrow);
  const inAddress = new URLSearchParams(location.search);
  const wasTypedEarly = [...new FormData(form)].some(([name, value]) => value !== (inAddress.get(name) ?? ""));
  if (wasTypedEarly) narrow();
});

document.addEventListener("click", (event) => {
  const lane = event.target.closest(".lane");
  if (!lane) return;
  const { left, width } = lane.getBoundingClientRect();
  const days = lane.dataset.days.split(" ");
  const hours = Math.floor(((event.clientX - left) / width) * days.length * 24);
  const start = `${days[Math.floor(hours / 24)]} ${String(hours % 24).padStart(2, "0")}:00`;
  const fields = document.getElementById("booking").elements;
  fields.host.value = lane.dataset.host;
  fields.gpus.value = lane.dataset.gpu;
  fields.at.value = new Date(start.replace(" ", "T")) < new Date() ? "now" : start;
  fields.for.select();
});

document.addEventListener("keydown", ({ key }) => key === "Escape" && (status.textContent = ""));

const root = document.documentElement;
root.dataset.theme = localStorage.theme ?? "";
document.getElementById("theme").addEventListener("click", () => {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  localStorage.theme = root.dataset.theme = (root.dataset.theme || usual) === "dark" ? "light" : "dark";
});

document.querySelectorAll("[data-log]").forEach(followLog);
