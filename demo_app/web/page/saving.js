// Remembering a fact. It stays in the tab's storage until the service has said that it is saved.
const unsaved = new Set(JSON.parse(sessionStorage.unsaved ?? "[]"));

function keepUnsaved() {
  try {
    sessionStorage.unsaved = JSON.stringify([...unsaved]);
    sessionStorage.typed = $("remember").fact.value;
  } catch {
    // The storage is full. The page still has the text, until it is closed.
  }
}

async function save(draft) {
  const { fact, workspace } = draft;
  // A long fact is stored to be found by its words alone.
  const embed = new Blob([fact]).size <= (limits.get("MAX_EMBEDDABLE_TEXT_BYTES")?.value ?? 0);
  unsaved.add(draft);
  keepUnsaved();
  show($("saved"), `Saving in “${workspace}”…`);
  try {
    const raw = await call("remember", { fact, workspace, embed });
    unsaved.delete(draft);
    keepUnsaved();
    show($("saved"), raw.new ? `Remembered in “${workspace}”.` : `“${workspace}” already had that.`, "good", raw);
    if (view.workspace === workspace && !view.query && view.starts.length === 1) list(view);
  } catch (failure) {
    show($("saved"), `Not saved in “${workspace}”. Your text is kept below.`, "bad", failure.raw);
    showUnsaved(draft, failure.message);
  }
}

function showUnsaved(draft, reason) {
  const box = element("textarea", { rows: 2, value: draft.fact, ariaLabel: "A fact that was not saved" });
  box.oninput = () => {
    draft.fact = box.value;
    keepUnsaved();
  };
  const again = button("Try again", async () => {
    item.remove();
    await save(draft);
  });
  const discard = button("Discard", async () => {
    item.remove();
    $("saved").replaceChildren();
    unsaved.delete(draft);
    keepUnsaved();
  });
  const why = element("p", { className: "bad" }, `Not saved in “${draft.workspace}”. ${reason}`);
  const item = element("li", {}, why, element("div", { className: "row" }, box, again, discard));
  $("unsaved").append(item);
}

for (const draft of unsaved) showUnsaved(draft, "It was waiting when the page was reloaded.");
$("remember").fact.value = sessionStorage.typed ?? "";
$("remember").fact.oninput = keepUnsaved;
onSubmit($("remember"), ({ fact }) => {
  $("remember").reset();
  save({ fact, workspace: workspace() });
});
$("remember").querySelector("button").onclick = (event) => event.detail < 2;
$("remember").fact.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("remember").requestSubmit();
};
