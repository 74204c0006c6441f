// Following a job's logs.

import { ask, isOver, repeat } from "./polling.js";
import { Terminal } from "./terminal.js";

export function followLog(box) {
  const [problem, empty] = box.querySelectorAll(":scope > p");
  const panes = [...box.querySelectorAll("[data-stream]")];
  let attempt = 0;
  let streams = {};

  function take(pane, { start, end, base64 }) {
    const name = pane.dataset.stream;
    if (streams[name]?.end !== start) {
      streams[name] = { terminal: new Terminal(pane.querySelector("pre")), decoder: new TextDecoder() };
    }
    const stream = streams[name];
    stream.isCut ??= start > 0;
    stream.end = end;
    pane.hidden = end === 0;
    const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
    if (bytes.length) stream.terminal.write(stream.decoder.decode(bytes, { stream: true }));
    pane.querySelector("small").hidden = !(stream.isCut || stream.terminal.hasDropped);
  }

  repeat(async () => {
    const wasOver = isOver();
    const offsets = Object.entries(streams).map(([name, { end }]) => [name, end]);
    const query = new URLSearchParams([["attempt", attempt], ...offsets]);
    const answer = await ask(`${box.dataset.log}?${query}`, { headers: { Accept: "application/json" } });
    const news = await answer.json();
    problem.hidden = answer.ok;
    problem.textContent = news.error ?? "";
    if (answer.ok) {
      if (news.attempt !== attempt) [attempt, streams] = [news.attempt, {}];
      for (const pane of panes) take(pane, news.pieces[pane.dataset.stream] ?? { start: 0, end: 0, base64: "" });
    }
    empty.textContent = wasOver ? "It printed nothing." : "It has printed nothing so far.";
    empty.hidden = !answer.ok || panes.some((pane) => !pane.hidden && pane.dataset.stream !== "notes");
    return wasOver && answer.ok;
  }, 0.5);
}
