// Asking again and again, but not while nobody looks.

const offline = document.getElementById("offline");

/** Whether this is the page of a job that has ended, after which nothing on it changes. */
export function isOver() {
  return document.querySelector("[data-is-active]")?.dataset.isActive === "0";
}

/** Until `ask` returns true. */
export async function repeat(ask, seconds) {
  for (let isFirst = true; ; isFirst = false) {
    try {
      if (isFirst || !document.hidden) {
        const isDone = await ask();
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
