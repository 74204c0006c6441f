// Asking again and again, but not while nobody looks.

const offline = document.getElementById("offline");

/** `fetch`, but only this run of ferry may answer. Once that has ended, anyone can take its port. */
export async function ask(address, options) {
  const answer = await fetch(address, options);
  if (answer.headers.get("Ferry-Run") !== document.body.dataset.run) throw new Error("not ferry");
  return answer;
}

/** Whether this is the page of a job that has ended, after which nothing on it changes. */
export function isOver() {
  return document.querySelector("[data-is-active]")?.dataset.isActive === "0";
}

/** Until `turn` returns true. */
export async function repeat(turn, seconds) {
  for (let isFirst = true; ; isFirst = false) {
    try {
      if (isFirst || !document.hidden) {
        const isDone = await turn();
        offline.hidden = true;
        if (isDone) return;
      }
    } catch {
      offline.hidden = false;
    }
    const next = Date.now() + seconds * 1000;
    const wasOver = isOver();
    while (Date.now() < next && isOver() === wasOver) await new Promise((wake) => setTimeout(wake, 100));
  }
}
