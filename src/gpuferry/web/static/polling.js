// Asking again and again, but not while nobody looks.

const NOT_YET = 204;
const offline = document.getElementById("offline");
let changes = 0;

/** `fetch`, until the answer is ready. Only this run of ferry may give it, as others can take its port. */
export async function ask(address, options) {
  for (;;) {
    const answer = await fetch(address, options);
    if (answer.headers.get("Ferry-Run") !== document.body.dataset.run) throw new Error("not ferry");
    if (answer.status !== NOT_YET) return answer;
  }
}

/** Whether the page is about jobs that have ended, after which their files do not change. */
export function isOver() {
  return document.querySelector("[data-is-active]")?.dataset.isActive === "0";
}

/** Has every fragment of the page asked for at once. */
export function askAgain() {
  changes++;
}

/** Calls `turn` every so many seconds. Once it returns true, only after a change. */
export async function repeat(turn, seconds) {
  for (;;) {
    const [changesBefore, wasOver] = [changes, isOver()];
    let isSettled = false;
    try {
      isSettled = await turn();
      offline.hidden = true;
    } catch {
      offline.hidden = false;
    }
    const due = isSettled ? Infinity : Date.now() + seconds * 1000;
    const isDue = () => Date.now() >= due || changes !== changesBefore || isOver() !== wasOver;
    while (document.hidden || !isDue()) await new Promise((wake) => setTimeout(wake, 50));
  }
}
