// Updates a fragment of the page in place, so that selections, focus, typing and clicks survive.
// Elements are paired by tag and id. The content of one with `data-drawn` belongs to a script.

export function morph(fragment, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  updateChildren(fragment, template.content);
}

function updateChildren(present, wanted) {
  const spare = Map.groupBy(present.children, keyOf);
  const pairs = [...wanted.childNodes].map((node) => [node, spare.get(keyOf(node))?.shift()]);
  [...spare.values()].flat().forEach((element) => element.remove());
  let next = present.firstChild;

  function dropNext() {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  }

  for (const [node, twin] of pairs) {
    while (twin && next instanceof Text) dropNext();
    if (twin && twin === next?.nextElementSibling) next = twin; // the one before it has moved down
    if (node instanceof Text && next instanceof Text) {
      if (next.data !== node.data) next.data = node.data;
      next = next.nextSibling;
    } else if (twin && twin === next) {
      next = next.nextSibling;
    } else {
      present.insertBefore(twin ?? node, next);
    }
    if (twin && !twin.hasAttribute("data-drawn")) update(twin, node);
  }
  while (next) dropNext();
}

function update(present, wanted) {
  for (const name of present.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (present.getAttribute(name) !== value) present.setAttribute(name, value);
  }
  updateChildren(present, wanted);
}

function keyOf(node) {
  return `${node.nodeName}#${node.getAttribute?.("id") ?? ""}`;
}
