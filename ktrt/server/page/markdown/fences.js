// Code fences. Models nest them at one length and indent them freely, which CommonMark misreads.

const OPENER = /^(`{3,})([^`]*)$|^(~{3,4})( ?\w.*|)$/;
const OPENER_AFTER_TEXT = /^([^`]*[:：]) *(`{3,})([\w+#-]*)$/;
const ONE_LINE = /^(`{3,})([^`].*?)(?<!`)\1$/;

export function lineAt(state, line) {
  return state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]).trimEnd();
}

function opener(text) {
  const match = OPENER.exec(text);
  return match && { marks: match[1] ?? match[3], info: (match[2] ?? match[4]).trim() };
}

// In a Markdown document, a bare fence opens a block if it is introduced and code follows it.
function opensInDocument(state, line, end) {
  const introduced = /^$|^#+ |[:：]$/.test(lineAt(state, line - 1));
  return introduced && line + 1 < end && !state.isEmpty(line + 1);
}

function extent(state, start, end, { marks, info }) {
  const isDocument = /^(markdown|mdx?)\b/i.test(info);
  // Some models indent the fence under its list item, but not the code.
  const least =
    state.sCount[start + 1] < state.blkIndent && !state.isEmpty(start + 1) ? 0 : state.blkIndent;
  let depth = 0;
  for (let line = start + 1; line < end; line++) {
    if (state.isEmpty(line)) continue;
    const inner = state.sCount[line] < state.sCount[start] + 4 && opener(lineAt(state, line));
    if (inner && inner.marks.startsWith(marks)) {
      if (inner.info || (isDocument && !depth && opensInDocument(state, line, end))) depth++;
      else if (!depth--) return { last: line, next: line + 1 };
    }
    if (state.sCount[line] < least) return { last: line, next: line };
  }
  return { last: end, next: end };
}

function pushCode(state, info, content, next) {
  Object.assign(state.push("fence", "code", 0), { info, content });
  state.line = next;
  return true;
}

export function fence(state, start, end, silent) {
  const text = lineAt(state, start);
  const [, marks, code] = ONE_LINE.exec(text) ?? [];
  if (code && !code.includes(marks)) return silent || pushCode(state, "", code.trim(), start + 1);
  const late = OPENER_AFTER_TEXT.exec(text);
  const found = late ? { marks: late[2], info: late[3] } : opener(text);
  // A list item or a quote must be opened first. This rule then gets the rest of its line.
  if (!found || (late && /^([-+*]|\d+[.)]|#+) |^>/.test(text))) return false;
  if (silent) return true;
  if (late) {
    state.push("paragraph_open", "p", 1);
    Object.assign(state.push("inline", "", 0), { content: late[1], children: [] });
    state.push("paragraph_close", "p", -1);
  }
  const { last, next } = extent(state, start, end, found);
  let indent = state.sCount[start];
  for (let line = start + 1; line < last; line++) {
    if (!state.isEmpty(line)) indent = Math.max(0, Math.min(indent, state.sCount[line]));
  }
  return pushCode(state, found.info, state.getLines(start + 1, last, indent, false), next);
}

// The library takes any deeply indented line as more of the paragraph, even a fence.
export function paragraphBeforeFence(paragraph) {
  return (state, start, end) => {
    for (let line = start + 1; line < end && !state.isEmpty(line); line++) {
      if (state.sCount[line] < state.blkIndent) break;
      if (/^`{3,}[^`]*$/.test(lineAt(state, line))) return paragraph(state, start, line);
    }
    return paragraph(state, start, end);
  };
}
