// Markdown's tokens as a tree of strings and {tag, attributes, children}. No HTML is ever parsed.

import { parse } from "./parser.js";

const node = (tag, attributes = {}, children = []) => ({ tag, attributes, children });

function link(href, title, children = []) {
  return node(
    "a",
    { href, title: title ?? href, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

function codeBlock(label, code) {
  const copy = node("button", { type: "button", class: "copy quiet", "aria-label": "Copy code" }, [
    "Copy",
  ]);
  return node("div", { class: "code" }, [
    node("div", { class: "code-head" }, [node("span", {}, [label]), copy]),
    node("pre", { tabindex: "0" }, [node("code", {}, [code])]),
  ]);
}

function opened(token) {
  if (token.tag === "a") return link(token.attrGet("href"), token.attrGet("title"));
  // An item keeps the number that the model gave it.
  if (token.tag === "li" && token.info) return node("li", { value: token.info });
  if (token.tag === "li" && token.markup === "+") return node("li", { class: "plus" });
  // The page's policy forbids style attributes.
  const alignment = token.attrGet("style")?.replace("text-align:", "");
  return node(token.tag, alignment ? { class: alignment } : {});
}

function leaf(token, inLink) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(
        token.info,
        token.type === "fence" ? token.content : token.content.trimEnd(),
      );
    case "code_inline":
    case "formula":
      return node(token.tag, {}, [token.content]);
    case "hr":
      return node("hr");
    case "image": {
      // Loading an image would tell its host what the model put in the address.
      const href = token.attrGet("src");
      if (!href) return `![${token.content}]()`;
      const label = `Image: ${token.content || href}`;
      return inLink ? label : link(href, token.attrGet("title"), [label]);
    }
    default:
      return token.content;
  }
}

function add(tokens, path) {
  for (const token of tokens) {
    const { children } = path.at(-1);
    if (token.type === "inline") {
      add(token.children, path);
    } else if (token.nesting > 0) {
      path.push(opened(token));
      children.push(
        token.tag === "table" ? node("div", { class: "table" }, [path.at(-1)]) : path.at(-1),
      );
    } else if (token.nesting < 0) {
      const { tag, attributes } = path.pop();
      if (tag === "a" && !children.length) children.push(attributes.href);
    } else {
      const child = leaf(
        token,
        path.some(({ tag }) => tag === "a"),
      );
      if (child) children.push(child);
    }
  }
}

export function markdownTree(text) {
  const root = node("div");
  add(parse(text), [root]);
  return root.children;
}
