// Sends the page's forms, each by itself, and shows their outcomes.

import { ask, askAgain } from "./polling.js";

const SUCCESS_SHOWN_MS = 10000; // for so long, the same form is not sent again
const base = document.body.dataset.base;
const messages = document.getElementById("messages");
const sending = new Set();
let lastSuccess = {};

document.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const fields = Object.fromEntries(new FormData(form));
  const key = form.action + JSON.stringify(fields);
  const isRepeat = sending.has(key) || (key === lastSuccess.key && Date.now() < lastSuccess.until);
  if (form.method !== "post" || isRepeat) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  sending.add(key);
  messages.querySelectorAll(".problem").forEach((old) => old.remove());
  const tell = newMessage();
  const host = form.querySelector("[name=host] :checked")?.text;
  tell(host ? `Asking ${host}` : "Working on it", "note");
  try {
    const body = JSON.stringify({ ...fields, request_id: crypto.randomUUID() });
    const { go, message, error, hint } = await (await ask(form.action, { method: "POST", body })).json();
    if (!error) lastSuccess = { key, until: Date.now() + SUCCESS_SHOWN_MS };
    if (go) location.assign(base + go);
    else if (message) tell(message, "done");
    else tell(error + (hint ? `\nTry: ${hint}` : ""), "problem");
    askAgain();
  } catch {
    tell("That got no answer. See the terminal in which ferry ui runs.", "problem");
  }
  sending.delete(key);
});

/** Returns a function that sets the message's text. It comes back if it was closed. */
function newMessage() {
  const message = document.getElementById("message").content.firstElementChild.cloneNode(true);
  message.querySelector("button").addEventListener("click", () => message.remove());
  return (text, kind) => {
    message.className = kind;
    message.querySelector("span").textContent = text;
    if (!message.isConnected) messages.append(message);
    if (kind === "done") setTimeout(() => message.remove(), SUCCESS_SHOWN_MS);
  };
}

document.addEventListener("keydown", ({ key }) => key === "Escape" && messages.replaceChildren());

// The list of jobs keeps its filter and its ticks in the address.

const filter = document.getElementById("filter");

function narrow(event) {
  const query = new URLSearchParams(new FormData(filter));
  if (event?.target.type !== "checkbox") query.delete("page");
  history.replaceState(null, "", `?${query}`);
  askAgain();
}

if (filter) {
  filter.addEventListener("input", narrow);
  const inAddress = new URLSearchParams(location.search);
  const isNew = ([name, value]) => value && !inAddress.getAll(name).includes(value);
  if ([...new FormData(filter)].some(isNew)) narrow(); // it was typed before this script came
}

document.addEventListener("click", (event) => {
  if (event.target.id === "compare") location.assign(`${base}/compare${location.search}`);
  const lane = event.target.closest(".lane");
  if (lane) fillInBooking(lane, event.clientX);
});

/** The lane's days and its present hour are in the server's zone, which may not be the browser's. */
function fillInBooking(lane, clickX) {
  const { left, width } = lane.getBoundingClientRect();
  const days = lane.dataset.days.split(" ");
  const hours = Math.floor(Math.min(Math.max((clickX - left) / width, 0), 0.999) * days.length * 24);
  const start = `${days[Math.floor(hours / 24)]} ${String(hours % 24).padStart(2, "0")}:00`;
  const form = document.getElementById("booking");
  form.elements.host.value = lane.dataset.host;
  form.elements.gpus.value = lane.dataset.gpu;
  form.elements.at.value = start <= lane.dataset.now ? "now" : start;
  form.scrollIntoView({ block: "nearest" });
  form.elements.for.focus();
  form.elements.for.select();
}
