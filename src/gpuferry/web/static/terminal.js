// As much of a terminal as progress bars and colours need. All that it is given stays text.

const MOST_COLUMNS = 2000;
const CONTROL = /(\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\x00-\x1f\x7f])/;
const UNFINISHED = /\x1b(\[[0-?]{0,40})?$/;
const PLAIN = {};

export class Terminal {
  hasDropped = false;
  #lines = [emptyLine()];
  #row = 0;
  #column = 0;
  #style = PLAIN;
  #held = "";

  constructor(element, mostLines) {
    this.mostLines = mostLines;
    this.element = element;
    element.replaceChildren();
  }

  write(text) {
    text = this.#held + text;
    this.#held = text.slice(-48).match(UNFINISHED)?.[0] ?? "";
    text = text.slice(0, text.length - this.#held.length);
    text.split(CONTROL).forEach((piece, n) => (n % 2 ? this.#obey(piece) : this.#print(piece)));
    this.#draw();
  }

  #print(text) {
    while (text) {
      if (this.#column >= MOST_COLUMNS) this.#obey("\n");
      const line = this.#lines[this.#row];
      const piece = text.slice(0, MOST_COLUMNS - this.#column);
      const end = this.#column + piece.length;
      line.text = line.text.slice(0, this.#column).padEnd(this.#column) + piece + line.text.slice(end);
      if (this.#style !== PLAIN || line.styles.length) {
        line.styles.length = line.text.length;
        line.styles.fill(this.#style, this.#column, end);
      }
      line.isDrawn = false;
      [this.#column, text] = [end, text.slice(piece.length)];
    }
  }

  #obey(control) {
    const numbers = control.slice(2, -1).split(/[;:]/).map(Number);
    const count = Math.min(numbers[0] || 1, MOST_COLUMNS);
    switch (control.startsWith("\x1b[") ? control.at(-1) : control) {
      case "\n": this.#column = 0; return this.#moveDown();
      case "\r": return (this.#column = 0);
      case "\b": return (this.#column = Math.max(this.#column - 1, 0));
      case "\t": return (this.#column += 8 - (this.#column % 8));
      case "A": return (this.#row = Math.max(this.#row - count, 0));
      case "B": return (this.#row = Math.min(this.#row + count, this.#lines.length - 1));
      case "C": return (this.#column += count);
      case "D": return (this.#column = Math.max(this.#column - count, 0));
      case "G": return (this.#column = count - 1);
      case "K": return this.#erase(numbers[0]);
      case "m": return (this.#style = restyled(this.#style, numbers));
    }
  }

  #moveDown() {
    if (++this.#row === this.#lines.length) this.#lines.push(emptyLine());
  }

  #erase(part) {
    const line = this.#lines[this.#row];
    const kept = [line.text.slice(0, this.#column), " ".repeat(this.#column) + line.text.slice(this.#column), ""];
    line.text = kept[part] ?? line.text;
    line.isDrawn = false;
  }

  #draw() {
    const { element } = this;
    const isAtTheEnd = element.scrollTop + element.clientHeight >= element.scrollHeight - 24;
    const dropped = this.#lines.splice(0, Math.max(this.#lines.length - this.mostLines, 0));
    dropped.forEach((line) => line.element?.remove());
    this.hasDropped ||= dropped.length > 0;
    this.#row = Math.max(this.#row - dropped.length, 0);
    let block = element.lastElementChild;
    for (const line of this.#lines.filter((line) => !line.isDrawn)) {
      if (!line.element) {
        // In blocks, which the browser lays out only when they come into sight.
        if (!block || block.childElementCount >= 100) block = element.appendChild(document.createElement("div"));
        line.element = block.appendChild(document.createElement("div"));
      }
      line.element.replaceChildren(...runsOf(line));
      line.isDrawn = true;
    }
    while (element.firstElementChild?.childElementCount === 0) element.firstElementChild.remove();
    if (isAtTheEnd) element.scrollTop = element.scrollHeight;
  }
}

function emptyLine() {
  return { text: "", styles: [], isDrawn: false, element: null };
}

function* runsOf({ text, styles }) {
  for (let start = 0, end = 1; start < text.length; start = end++) {
    if (!styles.length) end = text.length;
    while (end < text.length && styles[end] === styles[start]) end++;
    const { colour, background, isBold, isFaint } = styles[start] ?? PLAIN;
    const run = document.createElement("span");
    run.textContent = text.slice(start, end);
    if (colour) run.style.color = colour;
    if (background) run.style.backgroundColor = background;
    if (isBold) run.style.fontWeight = "bold";
    if (isFaint) run.style.opacity = 0.7;
    yield run;
  }
}

function restyled(style, codes) {
  style = { ...style };
  while (codes.length) {
    const code = codes.shift();
    const part = code % 60 >= 40 ? "background" : "colour";
    if (code === 0) style = {};
    else if (code === 1) style.isBold = true;
    else if (code === 2) style.isFaint = true;
    else if (code === 22) style.isBold = style.isFaint = false;
    else if (code === 39 || code === 49) style[part] = null;
    else if (code === 38 || code === 48) style[part] = codes.shift() === 5 ? numbered(codes.shift()) : rgb(codes.splice(0, 3));
    else if (code % 60 >= 30 && code % 60 < 48) style[part] = numbered(code % 10);
  }
  return Object.keys(style).length ? style : PLAIN;
}

function numbered(n) {
  if (n < 16) return `var(--ansi-${n % 8})`;
  if (n >= 232) return rgb(Array(3).fill(8 + (n - 232) * 10));
  return rgb([36, 6, 1].map((unit) => Math.floor((n - 16) / unit) % 6).map((level) => level && 55 + level * 40));
}

function rgb(levels) {
  return `rgb(${levels.join(" ")})`;
}
