// The review: the selected image, and the commands that act on it. An unlabelled image has the label null.
const { formatLabel, normalizeLabel, getSuggestion } = labelKind;
const LABELLED_TEXTS = { keep: "Keep", kept: "Kept", relabel: "Relabel…", relabelled: "Relabelled" };
const UNLABELLED_TEXTS = { keep: "Skip", kept: "Skipped", relabel: "Label…", relabelled: "Labelled" };
let selectedIndex = 0; // only this tab changes it
let hasNavigated = false; // since the last decision or undo

function selectIssue(index) {
  closeEditor();
  selectedIndex = Math.max(0, Math.min(index, issues.length - 1));
  writeItem("index", selectedIndex);
  renderReview();
  $("strip").scrollLeft = $("strip").children[selectedIndex].offsetLeft - $("strip").clientWidth / 2;
}

function recordLabel(label) {
  const previous = issues[selectedIndex].label;
  const isUnchanged = previous !== null && normalizeLabel(label) === normalizeLabel(previous);
  writeDecision(selectedIndex, { action: isUnchanged ? "keep" : "relabel", label });
}

function advanceSelection() {
  hasNavigated = false;
  selectIssue(selectedIndex + 1);
}

function navigateTo(index) {
  if (!flushEditor(recordLabel)) return;
  hasNavigated = true;
  selectIssue(index);
}

function undoDecision(index) {
  if (index === undefined || (index !== selectedIndex && !flushEditor(recordLabel))) return;
  revertDecision(index);
  hasNavigated = false;
  selectIssue(index);
}

// The U key undoes the decision of an image that the user navigated to, and otherwise the latest one.
function getUndoIndex() {
  const latestIndex = undoStack.at(-1)?.index;
  return readItem(selectedIndex) && (hasNavigated || latestIndex === undefined) ? selectedIndex : latestIndex;
}

function editLabel() {
  if (draft) return $("query").focus();
  const labels = readDecisions().flatMap((decision) => decision?.label ?? []);
  const names = [...new Set([...data.names, ...labels.flatMap(labelKind.listNames)])];
  const issue = issues[selectedIndex];
  openEditor(readItem(selectedIndex)?.label ?? issue.label ?? getSuggestion(issue), names, (label) => {
    recordLabel(label);
    advanceSelection();
  });
}

function saveCorrections() {
  if (!flushEditor(recordLabel)) return;
  renderReview();
  downloadCorrections(labelKind.serializeLabel);
}

function renderReview() {
  const issue = issues[selectedIndex];
  const decisions = readDecisions();
  const { action = "", label } = decisions[selectedIndex] ?? {};
  $("preview").src = issue.picture;
  $("position").textContent = `${selectedIndex + 1} of ${issues.length}`;
  $("path").textContent = getRelativePath(issue.path);
  const texts = issue.label === null ? UNLABELLED_TEXTS : LABELLED_TEXTS;
  $("label").textContent = issue.label === null ? "no label" : formatLabel(issue.label);
  $("keep").lastChild.textContent = texts.keep;
  $("relabel").lastChild.textContent = texts.relabel;
  $("suggested").textContent = formatLabel(getSuggestion(issue));
  $("reason").textContent = issue.reason;
  $("decision").dataset.action = action;
  $("decision").textContent =
    action === "relabel" ? `${texts.relabelled}: ${formatLabel(label)}` : { keep: texts.kept, drop: "Dropped" }[action] ?? "";
  const latestIndex = undoStack.at(-1)?.index ?? selectedIndex;
  $("undo").hidden = !action;
  $("undo-latest").hidden = latestIndex === selectedIndex;
  $("undo-position").textContent = latestIndex + 1;
  $("undo").firstChild.hidden = getUndoIndex() !== selectedIndex;
  $("undo-latest").firstChild.hidden = getUndoIndex() === selectedIndex;
  [...$("strip").children].forEach((thumbnail, index) => {
    thumbnail.dataset.action = decisions[index]?.action ?? "";
    thumbnail.setAttribute("aria-current", index === selectedIndex);
  });
  const countActions = (expected) => decisions.filter((decision) => decision?.action === expected).length;
  $("counts").textContent =
    `${countActions("relabel")} relabelled, ${countActions("drop")} dropped, ${countActions("keep")} kept, ` +
    `${countActions(undefined)} remaining` +
    (data.earlier.length ? `; the file also holds this run’s ${data.earlier.length} earlier corrections` : "") +
    (unpersisted.size ? ". This browser remembers nothing, so save before you leave" : "");
}

function isPreviewVisible() {
  const { top, bottom, height } = $("preview").getBoundingClientRect();
  return Math.min(bottom, innerHeight) - Math.max(top, 0) >= height / 2;
}

// While the image is off screen, the returned command only scrolls to it.
const requirePreview = (command) => () => (isPreviewVisible() ? command() : $("workspace").scrollIntoView());
const createDecisionCommand = (record) => requirePreview(() => (record(), advanceSelection()));

const commands = {
  keep: ["k", createDecisionCommand(() => writeDecision(selectedIndex, { action: "keep" }))],
  accept: ["a", createDecisionCommand(() => recordLabel(getSuggestion(issues[selectedIndex])))],
  drop: ["d", createDecisionCommand(() => writeDecision(selectedIndex, { action: "drop" }))],
  // The editor always opens, or the letters typed after R would run as commands.
  relabel: ["r", () => (isPreviewVisible() || $("workspace").scrollIntoView(), editLabel())],
  save: ["s", saveCorrections],
  back: ["arrowleft", () => navigateTo(selectedIndex - 1)],
  forward: ["arrowright", () => navigateTo(selectedIndex + 1)],
};
for (const id of data.editor === "none" ? ["accept", "relabel"] : []) {
  $(id).hidden = true;
  delete commands[id];
}
for (const [id, [, run]] of Object.entries(commands)) $(id).onclick = run;
const shortcuts = new Map([...Object.values(commands), ["u", requirePreview(() => undoDecision(getUndoIndex()))]]);
$("undo").onclick = () => undoDecision(selectedIndex);
$("undo-latest").onclick = () => undoDecision(undoStack.at(-1)?.index);

// The second click of a double click would act on the next image, or on whatever moved under the pointer.
function ignoreRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(#back, #forward)")) return;
  event.preventDefault();
  event.stopPropagation();
}
$("review").addEventListener("click", ignoreRepeatedClick, { capture: true });

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || $("cell")?.open) return;
  if (event.repeat && event.key === "Enter") return event.preventDefault(); // it would click the focused button again
  if (draft) return void (event.key === "Escape" && closeEditor());
  const run = shortcuts.get(event.key.toLowerCase());
  const isArrow = event.key.startsWith("Arrow");
  if (!run || (isArrow ? event.target.closest(".scroll") || !isPreviewVisible() : event.repeat)) return;
  event.preventDefault();
  run();
});
addEventListener("storage", renderReview); // the same report in another tab
addEventListener("beforeunload", (event) => {
  if (hasDraftChanges() || (unpersisted.size && undoStack.length)) event.preventDefault();
});
issues.forEach(({ picture }, index) => {
  const thumbnail = createButton("", () => navigateTo(index));
  thumbnail.append(createElement("img", { src: picture, alt: `image ${index + 1}` }));
  $("strip").append(thumbnail);
});
selectIssue(readItem("index") ?? 0);
