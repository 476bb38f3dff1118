// Brings an element up to date with a tree, changing as little as it can, so a selection stays.

const shown = new WeakMap();

function create(node) {
  if (typeof node === "string") return new Text(node);
  const element = document.createElement(node.tag);
  update(element, { attributes: {}, children: [] }, node);
  return element;
}

function updateText(target, old, text) {
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same++;
  target.replaceData(same, old.length - same, text.slice(same));
}

function update(target, old, node) {
  for (const name in old.attributes) if (!(name in node.attributes)) target.removeAttribute(name);
  for (const name in node.attributes) {
    if (old.attributes[name] !== node.attributes[name])
      target.setAttribute(name, node.attributes[name]);
  }
  updateChildren(target, old.children, node.children);
}

// The old tree remembers its DOM nodes, as a translator or an extension may add others.
function updateChildren(parent, olds, nodes) {
  nodes.targets = nodes.map((node, index) => {
    const [old, target] = [olds[index], olds.targets?.[index]];
    if (!target) return parent.appendChild(create(node));
    if (old.tag !== node.tag) {
      const fresh = create(node);
      target.replaceWith(fresh);
      return fresh;
    }
    if (node.tag) update(target, old, node);
    else if (old !== node) updateText(target, old, node);
    return target;
  });
  olds.targets?.slice(nodes.length).forEach((target) => target.remove());
}

function selectedIn(element) {
  const selection = getSelection();
  if (selection.isCollapsed || !selection.rangeCount) return null;
  const range = selection.getRangeAt(0);
  if (!element.contains(range.commonAncestorContainer)) return null;
  const before = new Range();
  before.setStart(element, 0);
  before.setEnd(range.startContainer, range.startOffset);
  return { text: String(range), start: String(before).length };
}

function position(element, offset) {
  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (offset > walker.nextNode().length) offset -= walker.currentNode.length;
  return [walker.currentNode, offset];
}

// Text moves to a new node when its markup closes. It can only have moved back, by that markup.
function select(element, { text, start }) {
  for (const wanted of [text, text.replace(/[*`~]/g, "")]) {
    const found = wanted ? element.textContent.lastIndexOf(wanted, start) : -1;
    if (found < 0) continue;
    getSelection().setBaseAndExtent(
      ...position(element, found),
      ...position(element, found + wanted.length),
    );
    return;
  }
}

export function patch(element, nodes) {
  const selected = selectedIn(element);
  updateChildren(element, shown.get(element) ?? [], nodes);
  shown.set(element, nodes);
  if (selected && !selectedIn(element)?.text.startsWith(selected.text)) select(element, selected);
}
