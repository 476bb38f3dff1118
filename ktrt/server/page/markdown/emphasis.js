// Bold and italic. CommonMark finds them in x**2 + y**2, and misses them in Chinese.

// These scripts put no space around a word, or none before its ending.
const UNSPACED =
  /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}\u3000-\u30ff\uff00-\uffef]/u;
const BEFORE_WORD = /[\s\p{Ps}\p{Pi}\p{Pd}\p{So}"'~:,;…¿¡\ufe0f]/u;
const IN_WORD = /[\p{L}\p{N}_]/u;

const firstOf = (text) => [...text.slice(0, 2)][0] ?? " ";
const lastOf = (text) => [...text.slice(-2)].at(-1) ?? " ";

function opens(behind, ahead, count) {
  const [before, after] = [lastOf(behind), firstOf(ahead)];
  // These are a wildcard, a pointer, Python's arguments and a quoted star.
  if (/[\s,;)\]}]/.test(after) || /^(kw)?args\b(?!\*)/.test(ahead)) return false;
  if (before === after && /["']/.test(before)) return false;
  if (count > 1) {
    const apart = BEFORE_WORD.test(before) || behind.endsWith("**/");
    return apart || UNSPACED.test(before) || UNSPACED.test(after);
  }
  // These are patterns of file names.
  if (/[./]/.test(after)) return false;
  if (BEFORE_WORD.test(before)) return true;
  // Before a number or in an equation, a star multiplies.
  const inEquation = /[=＝][^\s，。；]*$/.test(behind) || /^[^\s，。；]*[=＝]/.test(ahead);
  return UNSPACED.test(before) && !/\d/.test(after) && !inEquation;
}

function mayEnclose(text, after, count) {
  // These are a pattern of paths, and two powers as in 长**2 + 宽**2.
  if (/^\/.*\/$/.test(text) || (/^\d/.test(text) && /\d/.test(after))) return false;
  const unspaced = UNSPACED.test(after) || UNSPACED.test(lastOf(text));
  if (count === 1) {
    // Italics hold no lone star, and do not end inside brackets as in (int*).
    if (text.replaceAll("**", "").includes("*")) return false;
    if (text.split("(").length > text.split(")").length) return false;
    return unspaced || !(IN_WORD.test(after) || /[([]/.test(after) || /[/^]$/.test(text));
  }
  if (unspaced || !IN_WORD.test(after)) return true;
  // A label may touch what follows it, and an acronym's letters are bold within their words.
  return /[:.!?]$/.test(text) || (/^\p{L}+$/u.test(text) && /\p{L}/u.test(after));
}

export function stars(state, silent) {
  const { src, pos: start } = state;
  if (silent || src[start] !== "*") return false;
  while (state.pos < state.posMax && src[state.pos] === "*") state.pos++;
  const behind = src.slice(Math.max(0, start - 30), start);
  const ahead = src.slice(state.pos, state.pos + 30);
  const count = state.pos - start;
  state.push("stars", "", 0).meta = {
    start,
    end: state.pos,
    left: count,
    after: firstOf(ahead),
    opens: count <= 3 && opens(behind, ahead, count),
    closes: count <= 3 && !/\s/.test(lastOf(behind)),
    opened: [],
    closed: [],
  };
  return true;
}

function close(run, openers, src) {
  // The search is short, so that a reply full of stars costs no more than another.
  const oldest = Math.max(0, openers.length - 16);
  for (let index = openers.length - 1; run.left && index >= oldest; index--) {
    const opener = openers[index];
    const count = Math.min(opener.left, run.left);
    if (opener.left !== run.left && Math.max(opener.left, run.left) < 3) continue;
    if (!mayEnclose(src.slice(opener.end, run.start), run.after, count)) continue;
    const tags = [["em"], ["strong"], ["strong", "em"]][count - 1];
    opener.opened.unshift(...tags.toReversed());
    run.closed.push(...tags);
    opener.left -= count;
    run.left -= count;
    openers.length = index + (opener.left ? 1 : 0);
  }
}

function paired(tokens, src, Token) {
  // Emphasis may hold a link or lie within one, but never cross its edge.
  const scopes = [[]];
  for (const token of tokens) {
    if (token.nesting > 0) scopes.push([]);
    if (token.nesting < 0) scopes.pop();
    if (token.type !== "stars") continue;
    if (token.meta.closes) close(token.meta, scopes.at(-1), src);
    if (token.meta.opens && token.meta.left) scopes.at(-1).push(token.meta);
  }
  return tokens.flatMap((token) => {
    if (token.type !== "stars") return token;
    const { closed, left, opened } = token.meta;
    return [
      ...closed.map((tag) => new Token(`${tag}_close`, tag, -1)),
      Object.assign(new Token("text", "", 0), { content: "*".repeat(left) }),
      ...opened.map((tag) => new Token(`${tag}_open`, tag, 1)),
    ];
  });
}

export function pairStars(state) {
  for (const token of state.tokens) {
    if (token.type === "inline")
      token.children = paired(token.children, token.content, state.Token);
  }
}
