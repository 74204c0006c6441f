// Following a job's logs.

import { ask, askAgain, isOver, repeat } from "./polling.js";
import { Terminal } from "./terminal.js";

const LINES = 2000; // for each unit of reach
const NOTHING = { continues: false, is_cut: false, end: 0, base64: "" };

export function followLog(box) {
  const [problem, empty] = box.querySelectorAll(":scope > p");
  const panes = [...box.querySelectorAll("[data-stream]")];
  let attempt = 0;
  let streams = {};
  let reach = 1; // how far back the logs are shown
  let wantedReach = 1;

  function take(pane, { continues, is_cut, end, base64 }) {
    const [name, element] = [pane.dataset.stream, pane.querySelector("pre")];
    const fromTheEnd = element.scrollHeight - element.scrollTop;
    const goesFurtherBack = streams[name] && reach !== wantedReach;
    if (!continues) {
      const terminal = new Terminal(element, LINES * wantedReach);
      streams[name] = { terminal, decoder: new TextDecoder(), isCut: is_cut };
    }
    const stream = streams[name];
    stream.end = end;
    pane.hidden = end === 0;
    const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
    if (bytes.length) stream.terminal.write(stream.decoder.decode(bytes, { stream: true }));
    if (goesFurtherBack) element.scrollTop = element.scrollHeight - fromTheEnd - element.clientHeight / 2;
    pane.querySelector("small").hidden = !(stream.isCut || stream.terminal.hasDropped);
    pane.querySelector("button").hidden = wantedReach >= Number(box.dataset.mostReach);
  }

  box.addEventListener("click", ({ target }) => {
    if (!target.matches("button")) return;
    wantedReach = reach * 4;
    askAgain();
  });

  repeat(async () => {
    const [wasOver, asked] = [isOver(), wantedReach];
    const offsets = asked === reach ? Object.entries(streams).map(([name, { end }]) => [name, end]) : [];
    const query = new URLSearchParams([["attempt", attempt], ["reach", asked], ...offsets]);
    const answer = await ask(`${box.dataset.log}?${query}&fragment`, { headers: { Accept: "application/json" } });
    const news = await answer.json();
    if (asked !== wantedReach || answer.status === 503) return false;
    problem.hidden = answer.ok;
    problem.textContent = news.error ?? "";
    if (answer.ok) {
      for (const pane of panes) take(pane, news.pieces[pane.dataset.stream] ?? NOTHING);
      [attempt, reach] = [news.attempt, asked];
    }
    empty.textContent = wasOver ? "It printed nothing." : "It has printed nothing so far.";
    empty.hidden = !answer.ok || panes.some((pane) => !pane.hidden && pane.dataset.stream !== "notes");
    return wasOver && answer.ok;
  }, 0.5);
}
