// The review's decisions: their storage, their undo history, and corrections.csv.
const issues = data.suspects;
const unpersisted = new Map(); // the items that localStorage rejected
let undoStack = []; // this tab's decisions: the issue's index, and the decision that was replaced

// Each decision is a separate item, so that two tabs never overwrite each other's work.
function readItem(name) {
  if (unpersisted.has(name)) return unpersisted.get(name);
  try {
    return JSON.parse(localStorage.getItem(`${data.key}:${name}`));
  } catch {
    return null;
  }
}

function writeItem(name, value) {
  try {
    localStorage.setItem(`${data.key}:${name}`, JSON.stringify(value));
    unpersisted.delete(name);
  } catch {
    unpersisted.set(name, value);
  }
}

// Each is null or { action, label }, where action is "keep", "relabel" or "drop".
const readDecisions = () => issues.map((_, index) => readItem(index));

function writeDecision(index, decision) {
  undoStack.push({ index, previous: readItem(index) });
  writeItem(index, decision);
}

function revertDecision(index) {
  const entry = undoStack.findLast((entry) => entry.index === index);
  undoStack = undoStack.filter((other) => other !== entry);
  writeItem(index, entry?.previous ?? null);
}

// Undo must not revert a decision that another tab has made since.
addEventListener("storage", (event) => {
  undoStack = undoStack.filter(({ index }) => event.key !== `${data.key}:${index}`);
});

// The apostrophe keeps a spreadsheet from running a cell, and finetune takes it off again.
function escapeCell(text) {
  const formula = /^\s*[=+\-@]|^[\t\r]/.test(text) && !/^-\d+(\.\d+)?$/.test(text);
  const inert = formula ? `'${text}` : text;
  return /[",;\t\r\n]/.test(inert) ? `"${inert.replaceAll('"', '""')}"` : inert;
}

function downloadCorrections(serializeLabel) {
  const rows = new Map(data.earlier);
  readDecisions().forEach((decision, index) => {
    if (decision?.action === "drop") rows.set(issues[index].path, null);
    if (decision?.action === "relabel") rows.set(issues[index].path, serializeLabel(decision.label));
  });
  const lines = [["path", "label"], ...rows].map(([path, label]) => `${escapeCell(path)},${escapeCell(label ?? "")}\n`);
  const href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  createElement("a", { href, download: "corrections.csv" }).click();
}
