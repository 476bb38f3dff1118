// Markdown as models write it. Where text may be markup or content, it is content.

import MarkdownIt from "../vendor/markdown-it.esm.min.mjs";
import { pairStars, stars } from "./emphasis.js";
import { fence, lineAt, paragraphBeforeFence } from "./fences.js";

const INTERRUPTS = { alt: ["paragraph", "blockquote", "list"] };
// These are Python's prompt, a comparison, a crontab's times and a lone sign.
const NOT_A_BLOCK = /^(>>>|>[=\d]|(\* ){4}\*|[-+*]$)/;
const FORMULA = /\\\([^\n]{0,999}?\\\)|\\\[[^]{0,999}?\\\]|\$\$[^]{1,999}?\$\$|\\[*`]/y;

function builtIn(name) {
  const { ruler } = new MarkdownIt().block;
  ruler.enableOnly([name]);
  return ruler.getRules("")[0];
}

function unlessPlain(rule) {
  return (state, line, ...rest) =>
    !NOT_A_BLOCK.test(lineAt(state, line)) && rule(state, line, ...rest);
}

function formula(state, silent) {
  FORMULA.lastIndex = state.pos;
  const [text] = FORMULA.exec(state.src) ?? [];
  if (!text || state.pos + text.length > state.posMax) return false;
  if (!silent) state.pending += text;
  state.pos += text.length;
  return true;
}

// A formula's lines may start with a sign, which would make a list.
function formulaBlock(state, start, end, silent) {
  const first = lineAt(state, start);
  const closer = { "\\[": "\\]", $$: "$$" }[first.slice(0, 2)];
  if (!closer || first.includes(closer, 2)) return false;
  if (silent) return true;
  let line = start + 1;
  while (line < end && !state.isEmpty(line) && !fence(state, line, end, true)) {
    if (lineAt(state, line++).includes(closer)) break;
  }
  state.push("formula", "p", 0).content = state.getLines(start, line, state.blkIndent, false);
  state.line = line;
  return true;
}

function cells(row, cell) {
  const inner = row.replace(/^\||(?<!\\)\|$/g, "");
  return [...`${inner}|`.matchAll(cell)].map(([, text]) => text.replaceAll("\\|", "|"));
}

// A bar inside a cell gives its row too many cells, and the library drops those.
function keepingEveryCell(table) {
  return (state, start, end, silent) => {
    const first = state.tokens.length;
    if (!table(state, start, end, silent)) return false;
    const rows = [];
    for (const token of state.tokens.slice(first)) {
      if (token.type === "tr_open") rows.push({ text: lineAt(state, token.map[0]), slots: [] });
      if (token.type === "inline") rows.at(-1).slots.push(token);
    }
    for (const { text, slots } of rows) {
      if (cells(text, /((?:\\\||[^|])*)\|/g).length <= slots.length) continue;
      const found = cells(text, /((?:`[^`]*`|\\\||[^|])*)\|/g);
      found.push(found.splice(slots.length - 1).join("|"));
      slots.forEach((slot, index) => (slot.content = found[index]?.trim() ?? ""));
    }
    return true;
  };
}

const parser = new MarkdownIt({ html: false, linkify: true });
// Each of these swallows characters of code, paths or formulas.
parser.block.ruler.disable(["fence", "lheading", "reference"]);
parser.inline.ruler.disable(["autolink", "entity", "escape", "linkify", "newline"]);
parser.block.ruler.before("table", "model_fence", fence, INTERRUPTS);
parser.block.ruler.after("code", "formula", formulaBlock, INTERRUPTS);
parser.block.ruler.at("table", keepingEveryCell(builtIn("table")), { alt: ["paragraph"] });
parser.block.ruler.at("blockquote", unlessPlain(builtIn("blockquote")), INTERRUPTS);
parser.block.ruler.at("hr", unlessPlain(builtIn("hr")), INTERRUPTS);
parser.block.ruler.at("list", unlessPlain(builtIn("list")), { alt: ["paragraph", "blockquote"] });
parser.block.ruler.at("paragraph", paragraphBeforeFence(builtIn("paragraph")));
parser.inline.ruler.before("backticks", "formula", formula);
parser.inline.ruler.at("emphasis", stars);
parser.core.ruler.after("inline", "pair_stars", pairStars);
// Otherwise main.py is a web site, and handlers[name](event) is a link.
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (url) => url;

export function parse(text) {
  return parser.parse(text, {});
}
