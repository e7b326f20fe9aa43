// The label editor. It holds a draft, which is recorded or explicitly cancelled, and never lost.
let draft = null; // { initialLabel, names, tags, options, error, highlighted, onSubmit } while the editor is open

const getQuery = () => $("query").value.trim().normalize("NFC");
const joinDraftTags = () => [...draft.tags].sort().join(";");
const hasDraftChanges = () => Boolean(draft && (getQuery() || (labelKind.isMultiple && joinDraftTags() !== draft.initialLabel)));

// `onSubmit` receives the new label. `names` are the known classes or tags.
function openEditor(label, names, onSubmit) {
  const tags = new Set(labelKind.isMultiple ? parseTags(label) : []);
  draft = { initialLabel: labelKind.normalizeLabel(label), names, tags, onSubmit };
  $("editor").hidden = false;
  $("query").value = "";
  updateOptions();
}

function closeEditor() {
  draft = null;
  $("query").blur(); // a hidden input receives keys until the next frame
  $("editor").hidden = true;
}

function updateOptions() {
  const { options, error } = labelKind.parseInput(draft.names, getQuery());
  Object.assign(draft, { options, error, highlighted: error ? -1 : 0 });
  renderEditor(getQuery() && error);
}

function renderEditor(error) {
  const createTagChip = (tag) => createButton(tag, () => (draft.tags.delete(tag), renderEditor()));
  $("chosen").replaceChildren(...[...draft.tags].map(createTagChip));
  $("options").replaceChildren(...draft.options.map((option) => createButton(option.text, () => selectOption(option))));
  $("options").children[draft.highlighted]?.setAttribute("aria-pressed", true);
  $("hint").textContent = error || labelKind.hint;
  $("hint").className = error ? "bad" : "dim";
  $("query").focus();
}

// A single tag is toggled, and several are added.
function selectOption({ values }) {
  if (!labelKind.isMultiple) return draft.onSubmit(values[0]);
  if (values.length > 1 || !draft.tags.delete(values[0])) values.forEach((tag) => draft.tags.add(tag));
  $("query").value = "";
  updateOptions();
}

// Return the draft's label, including the highlighted option, or null after showing the error.
function resolveDraft() {
  const option = draft.options[draft.highlighted];
  if (labelKind.isMultiple) {
    option?.values.forEach((tag) => draft.tags.add(tag));
    return joinDraftTags();
  }
  if (!option) renderEditor(draft.error);
  return option?.values[0] ?? null;
}

// Close the editor before the user leaves it. Return false if its text needs the user's confirmation first.
function flushEditor(onLabel) {
  if (hasDraftChanges()) {
    if (getQuery() && !draft.options[draft.highlighted]?.isExact) {
      renderEditor(draft.error || "Confirm the highlighted option with OK, or cancel.");
      return false;
    }
    onLabel(resolveDraft());
  }
  closeEditor();
  return true;
}

$("query").oninput = updateOptions;
$("query").onkeydown = (event) => {
  if (event.isComposing) return;
  const { options, highlighted } = draft;
  if (event.key === "ArrowDown") draft.highlighted = (highlighted + 1) % options.length || 0;
  else if (event.key === "ArrowUp") draft.highlighted = highlighted > 0 ? highlighted - 1 : options.length - 1;
  else if (event.key === "Enter" && !event.repeat && labelKind.isMultiple && options.length) selectOption(options[highlighted]);
  else return;
  event.preventDefault();
  renderEditor(getQuery() && draft.error);
};
$("editor").onsubmit = (event) => {
  event.preventDefault();
  const label = resolveDraft();
  if (label !== null) draft.onSubmit(label);
};
$("cancel").onclick = closeEditor;
