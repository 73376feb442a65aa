// The list of a workspace's memories: browsing, searching, and forgetting with an undo.
const PAGE_SIZE = 10;
// `starts` has where each page so far begins: a cursor when browsing, and an offset in a search.
let view = { workspace: "", query: "", starts: [], next: null };
let latestListing = 0;  // A late answer must not replace a newer one.
// These stay at the end of their workspace's list, so that each can still be brought back.
const forgotten = new Map();
const forgottenIn = (name) => [...forgotten.keys()].filter((item) => forgotten.get(item) === name);

async function fetchPage({ workspace, query, starts }) {
  const start = starts.at(-1);
  if (query) {
    const raw = await call("recall", { workspace, query, limit: PAGE_SIZE, offset: start ?? 0 });
    return { raw, memories: [...raw.memories, ...raw.omitted.map((id) => ({ id }))], next: raw.next_offset };
  }
  const raw = await call("list_memories", { workspace, limit: PAGE_SIZE, cursor: start, newest_first: true, count: true });
  return { raw, memories: raw.memories, next: raw.next_cursor };
}

function summary({ workspace, query, starts }, { raw, memories }) {
  const page = `This is page ${starts.length}.`;
  if (!query) {
    const total = `“${workspace}” has ${counted(raw.total, "memory", "memories")}`;
    return raw.total ? `${total}, newest first. ${page}` : `${total}.`;
  }
  const most = limits.get("MAX_QUERY_TERMS")?.value;
  const cut = raw.query_truncated ? ` Only the first ${most} words were used (MAX_QUERY_TERMS).` : "";
  return (memories.length ? `The best matches in “${workspace}”. ${page}` : `Nothing in “${workspace}” matches.`) + cut;
}

function enablePaging() {
  $("previous").ariaDisabled = view.starts.length < 2;
  $("next").ariaDisabled = view.next === null;
}

async function list(wanted) {
  const turn = ++latestListing;
  try {
    const page = await fetchPage(wanted);
    if (turn !== latestListing) return;
    view = { ...wanted, next: page.next };
    show($("listed"), summary(view, page), "", page.raw);
    $("memories").replaceChildren(...page.memories.map(asItem), ...forgottenIn(view.workspace));
  } catch (failure) {
    if (turn !== latestListing) return;
    show($("listed"), `The memories of “${wanted.workspace}” can't be listed. ${failure.message}`, "bad", failure.raw);
  }
  enablePaging();
}

function listFromTheStart() {
  view = { workspace: workspace(), query: $("search").query.value.trim(), starts: [null], next: null };
  $("memories").replaceChildren();
  show($("listed"), `Looking in “${view.workspace}”…`);
  enablePaging();
  return list(view);
}

function asItem({ content, id, stored_at, expires_at }) {
  const listing = view, { workspace } = listing;
  const when = (time) => new Date(time).toLocaleString();
  const about = [id, stored_at && `stored ${when(stored_at)}`, expires_at && `expires ${when(expires_at)}`];
  const text = element("div", { className: "text", dir: "auto" }, content ?? "This one is long.");
  const controls = element("div", { className: "row" }, element("small", {}, about.filter(Boolean).join(" · ")));
  const trouble = element("div", { role: "alert" });
  const item = element("li", {}, text, controls, trouble);
  let copy = null;  // While it is forgotten: the JSON Lines that bring it back.

  const reporting = (work) => async (target) => {
    trouble.replaceChildren();
    try {
      await work(target);
    } catch (failure) {
      // The list may have moved on, and the failure must still be seen.
      show(item.isConnected ? trouble : $("listed"), `In “${workspace}”: ${failure.message}`, "bad", failure.raw);
    }
  };

  async function read(target) {
    let whole = "";
    for (let offset = 0; offset !== null && item.isConnected;) {
      const chunk = await call("retrieve_source", { workspace, handle: id, offset });
      text.textContent = whole += chunk.text;
      offset = chunk.next_offset;
    }
    target.style.visibility = "hidden";
  }

  async function forgetOrUndo(target) {
    const raw = copy ? await restore(copy) : await call("forget", { workspace, id, copy: true });
    if (raw.found === false) throw new Failure("It had already been forgotten.", raw);
    copy = raw.copy ?? null;
    item.className = copy ? "forgotten" : "";
    target.textContent = copy ? "Undo" : "Forget";
    if (copy) forgotten.set(item, workspace); else forgotten.delete(item);
    // In a search, forgetting one moves the later ones up. One that comes back may rank last.
    if (copy && listing.query && listing.next) listing.next -= 1;
    if (item.isConnected) show($("listed"), `${copy ? "Forgot a memory of" : "Brought a memory back to"} “${workspace}”.`, "", raw);
  }

  if (content === undefined) controls.append(button("Read", reporting(read)));
  controls.append(button("Forget", reporting(forgetOrUndo)));
  return item;
}

// A link whose other end is still forgotten can't come back yet, so each later undo tries it again.
let looseLinks = [];

async function restore(copy) {
  const lines = [...copy.trimEnd().split("\n"), ...looseLinks];
  const raw = await call("import", lines.join("\n"));
  if (!raw.imported) throw new Failure(`It can't be brought back: ${raw.skipped[0]?.reason}`, raw);
  const skipped = new Set(raw.skipped.map(({ line }) => lines[line - 1]));
  looseLinks = [...skipped].filter((line) => JSON.parse(line).type === "link");
  return raw;
}

$("previous").onclick = ({ detail }) => detail < 2 && view.starts.length > 1 && list({ ...view, starts: view.starts.slice(0, -1) });
$("next").onclick = ({ detail }) => detail < 2 && view.next !== null && list({ ...view, starts: [...view.starts, view.next] });
onSubmit($("search"), listFromTheStart);
$("search").query.oninput = ({ target }) => target.value || listFromTheStart();

$("workspace").value = new URLSearchParams(location.search).get("workspace") ?? "";
$("workspace").oninput = () => {
  const query = workspace() === "default" ? "" : `?${new URLSearchParams({ workspace: workspace() })}`;
  history.replaceState(null, "", location.pathname + query);
  listFromTheStart();
};
listFromTheStart();
