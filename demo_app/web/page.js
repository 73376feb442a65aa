"use strict";
const PATIENCE_SECONDS = 10, CHART_SECONDS = 60;
const $ = (id) => document.getElementById(id);
const text = (size) => "x".repeat(size);
// What a trial stores is forgotten at once, and expires in case the page is closed first.
const TRIAL = { workspace: "trials of the page", ttl_seconds: 60 };
const compile = (fragments) => ["compile_context", { query: "demo", token_budget: 100, fragments, ...TRIAL }];
// Base64 comes in fours. Line ends, which the service allows, make up any other size.
const media = (size) => ({ media: { mime: "image/png", bytes_b64: text(size - size % 4) + "\n".repeat(size % 4) } });
function allMedia(total) {
  const most = limits.get("MAX_MEDIA_BYTES").value;
  return Array.from({ length: Math.ceil(total / most) }, (_, index) => media(Math.min(most, total - index * most)));
}
// For each cap, a request that uses n of it.
const TRIES = {
  MAX_FACT_BYTES: ["A fact", (n) => ["remember", { fact: text(n), embed: false, ...TRIAL }]],
  MAX_METADATA_BYTES: ["Its metadata", (n) => ["remember", { fact: "a try", metadata: { m: text(Math.max(n - '{"m":""}'.length, 0)) }, ...TRIAL }]],
  MAX_QUERY_CHARS: ["A query", (n) => ["recall", { query: text(n) }]],
  MAX_FRAGMENTS: ["Fragments", (n) => compile(Array(n).fill({ content: "x" }))],
  MAX_FRAGMENT_BYTES: ["One fragment", (n) => compile([{ content: text(n) }])],
  MAX_MEDIA_BYTES: ["An image", (n) => compile([media(n)])],
  MAX_TOTAL_MEDIA_BYTES: ["All images", (n) => compile(allMedia(n))],
  MAX_RECALL_LIMIT: ["Recall's limit", (n) => ["recall", { query: "demo", limit: n }]],
};
const CHARTS = {
  admitted: ["Admitted", "good", (n) => `${Math.round(n)} a second`],
  waiting: ["Waiting", "note", (n) => `${n}`],
  refused: ["Refused", "bad", (n) => `${Math.round(n)} a second`],
  memory: ["System memory", "", (n) => roughly(n)],
};
let limits = new Map(), clampNames = new Map(), samples = [];
const latest = { send: 0, refresh: 0 };  // so that a late answer doesn't replace a newer one

const UNITS = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]];

// A cap is shown exactly.
function amount(value, unit) {
  if (value === null) return "off";
  const [name, size] = UNITS.find(([, s]) => unit === "bytes" && value && value % s === 0) ?? [unit, 1];
  return `${(value / size).toLocaleString("en")} ${name}`;
}

function roughly(bytes) {
  const [name, size] = UNITS.find(([, s]) => bytes >= s) ?? ["bytes", 1];
  return `${(bytes / size).toLocaleString("en", { maximumFractionDigits: 1 })} ${name}`;
}

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);  // as text, never as markup
  return made;
}

function action(label, onclick, ariaLabel = null) {
  return Object.assign(element("button", label), { onclick, ariaLabel });
}

// It throws an Error whose message says what happened, and what to do.
async function call(path, body) {
  const headers = sessionStorage.token ? { authorization: `Bearer ${sessionStorage.token}` } : {};
  const signal = AbortSignal.timeout(PATIENCE_SECONDS * 1000);
  let response, result;
  try {
    response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
    result = await response.text();
  } catch (error) {
    throw new Error(error.name === "TimeoutError"
      ? `No answer: timed out after ${PATIENCE_SECONDS} seconds. The service may be busy, so try again.`
      : "The service can't be reached. Check that it is running (make demo), and try again.");
  }
  $("login").hidden = response.status !== 401;
  if (response.status === 401) {
    throw new Error(headers.authorization ? "That token is wrong. Enter the one that the service was started with." : "Enter this store's token.");
  }
  try {
    result = JSON.parse(result);
  } catch {
    result = null;
  }
  if (result && (response.ok || result.detail)) return [response, result];
  const advice = response.status === 413 ? "Raise the proxy's limit for bodies." : "Check that the service is running behind it.";
  throw new Error(`A proxy answered ${response.status} in place of the service. ${advice}`);
}

function show(line, kind, ...content) {
  Object.assign($("status"), { textContent: line, className: kind });
  $("answer").replaceChildren(...content);
  $("outcome").scrollIntoView({ block: "nearest" });
}

function inWorkspace(body) {
  const workspace = $("workspace").value.trim();
  return workspace ? { ...body, workspace } : body;
}

// A button of one memory. What goes wrong is shown beside it, so that the list stays.
function memoryAction(label, item, work) {
  return action(label, async ({ target }) => {
    const ask = async (operation, body) => {
      const [response, result] = await call(operation, body);
      if (!response.ok) throw new Error(result.detail);
      return result;
    };
    target.disabled = true;
    try {
      await work(ask);
      target.remove();
    } catch (error) {
      item.append(Object.assign(element("small", error.message), { className: "bad" }));
      target.disabled = false;
    }
  });
}

function asItem({ content, id, stored_at, expires_at }, onForgotten) {
  const when = (time) => new Date(time).toLocaleString();
  const about = [id, stored_at && `stored ${when(stored_at)}`, expires_at && `expires ${when(expires_at)}`];
  const words = element("span", content ?? element("em", "This one is long."));
  const item = element("li", words, element("small", about.filter(Boolean).join(" · ")));
  if (content === undefined) {
    item.append(memoryAction("Read it", item, async (ask) => {
      words.replaceChildren();
      for (let offset = 0; offset !== null && item.isConnected;) {
        const chunk = await ask("retrieve_source", { handle: id, offset });
        words.append(chunk.text);
        offset = chunk.next_offset;
      }
    }));
  }
  item.append(memoryAction("Forget", item, async (ask) => {
    await ask("forget", { id });
    item.replaceChildren(element("em", "Forgotten."));
    onForgotten();
  }));
  return item;
}

function asMemories({ memories, omitted, next_offset, query_truncated }, body) {
  const offset = body.offset ?? 0;
  const page = (at) => send("recall", { ...body, offset: at }).then(() => $("answer").focus());  // Its button has gone.
  let forgotten = 0;  // Each moves the later ones up.
  const items = [...memories, ...omitted.map((id) => ({ id }))].map((memory) => asItem(memory, () => forgotten++));
  const mostWords = limits.get("MAX_QUERY_TERMS")?.value;
  return [
    query_truncated && Object.assign(element("p", `Only the first ${mostWords} words of the query were used (MAX_QUERY_TERMS).`), { className: "note" }),
    !items.length && element("p", "No memories match."),
    Object.assign(element("ol", ...items), { start: offset + 1 }),
    offset > 0 && action("First page", () => page(0)),
    next_offset !== null && action("Next page", () => page(next_offset - forgotten)),
  ].filter(Boolean);
}

// It resolves to whether the call succeeded.
async function send(operation, body) {
  const turn = ++latest.send;
  show("Sending…", "");
  try {
    const [response, result] = await call(operation, body);
    const stored = body.workspace === TRIAL.workspace ? [result.id, ...result.retrieval_handles ?? []] : [];
    await Promise.all(stored.filter(Boolean).map((id) => call("forget", { id })));
    if (turn !== latest.send) return response.ok;
    const clamps = Object.entries(result.clamped ?? {}).map(([at, to]) =>
      `, with ${at.slice(1)} clamped to ${to.toLocaleString("en")} (${clampNames.get(`POST /${operation} ${at}`)})`);
    show(`${response.status} from POST /${operation}${clamps.join("")}`, !response.ok ? "bad" : clamps.length ? "note" : "good",
      ...(result.memories ? asMemories(result, body) : [element("p", result.detail ?? ""), element("pre", JSON.stringify(result, null, 2))]));
    return response.ok;
  } catch (error) {
    if (turn === latest.send) show(error.message, "bad");
    return false;
  } finally {
    refresh();
  }
}

function button(label, name, extra) {
  const onclick = () => limits.has(name) && send(...TRIES[name][1](limits.get(name).value + extra));
  return action(label, onclick, `${label}: ${name}`);
}

async function refresh() {
  const turn = ++latest.refresh;
  const [response, state] = await call("limits").catch((error) => [null, { detail: error.message }]);
  if (turn !== latest.refresh) return;
  Object.assign($("notice"), { textContent: response?.ok ? "" : state.detail, className: "bad" });
  if (!response?.ok) return;
  const { budget } = state;
  $("meter").value = (budget.in_use + budget.held) / budget.total || 0;
  $("budget").textContent = `Of the budget for bodies, ${roughly(budget.in_use + budget.held)} of ${roughly(budget.total)} is in use. ` +
    `On disk: ${roughly(budget.spooled)}. Scanner: ${state.engine}.`;
  drawCharts(state);
  listLimits(state);
}

function drawCharts({ calls, budget }) {
  const now = performance.now() / 1000, last = samples.at(-1);
  if (last && now - last.at < 0.5) return;  // A rate over a shorter time would be mostly noise.
  const rate = (key) => last ? Math.max(calls[key] - last.calls[key], 0) / (now - last.at) : 0;
  samples = samples.filter(({ at }) => at > now - CHART_SECONDS);
  samples.push({ at: now, calls, admitted: rate("admitted"), refused: rate("refused"), waiting: budget.waiting, memory: budget.memory });
  for (const [key, [label, , spell]] of Object.entries(CHARTS)) {
    const figure = $(`chart-${key}`), peak = Math.max(...samples.map((sample) => sample[key]));
    const points = samples.map((sample) => `${sample.at - now + CHART_SECONDS},${1 - sample[key] / (peak || 1)}`);
    figure.querySelector("polyline").setAttribute("points", points.join(" "));
    figure.querySelector("figcaption").replaceChildren(`${label}: ${spell(samples.at(-1)[key])}`, element("br"), element("small", `peak ${spell(peak)}`));
  }
}

function listLimits({ limits: rows, counts, own }) {
  limits = new Map(rows.filter((row) => row.limit).map((row) => [row.limit, row]));
  clampNames = new Map(rows.filter((row) => row.rule === "clamp_max").map((row) => [`${row.route} /${row.path}`, row.limit]));
  for (const name of new Set([...own, ...limits.keys()])) {
    const { value, unit, overflow, reason } = limits.get(name), count = counts[name] ?? 0;
    const row = $(name) ?? Object.assign($("limits").insertRow(), { id: name });
    [name, amount(value, unit), overflow, `${count}`, reason].forEach((content, index) => {
      const cell = row.cells[index] ?? row.insertCell();
      if (cell.textContent !== content) cell.textContent = content;  // else a selection would be lost
    });
    row.className = count ? "met" : "";
    if (name in TRIES) $(`try-${name}`).textContent = `${amount(value, unit)}, met\u00a0${count}×`;
  }
  $("fact-cap").textContent = `A fact may have ${amount(limits.get("MAX_FACT_BYTES").value, "bytes")}.`;
  filterLimits();
}

function filterLimits() {
  const words = $("filter").value.toLowerCase().split(/\s+/), rows = [...$("limits").rows];
  for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
  $("no-limits").hidden = rows.some((row) => !row.hidden);
}

for (const [key, [, className]] of Object.entries(CHARTS)) {
  const figure = Object.assign(element("figure"), { id: `chart-${key}`, className });
  figure.innerHTML = `<svg viewBox="0 0 ${CHART_SECONDS} 1" preserveAspectRatio="none" aria-hidden="true"><polyline/></svg><figcaption></figcaption>`;
  $("charts").append(figure);
}
$("filter").oninput = filterLimits;
for (const [name, [label]] of Object.entries(TRIES)) {
  const row = $("tries").insertRow();
  row.insertCell().append(label, Object.assign(element("small"), { id: `try-${name}` }));
  for (const cell of [button("At the cap", name, 0), button("One past", name, 1)]) row.insertCell().append(cell);
}
const SUBMIT = {
  // A long fact is stored to be found by its words alone.
  async remember({ fact }) {
    const box = $("remember").fact, embed = new Blob([fact]).size <= (limits.get("MAX_EMBEDDABLE_TEXT_BYTES")?.value ?? Infinity);
    box.value = "";
    if (!await send("remember", inWorkspace({ fact, embed }))) box.value ||= fact;
  },
  recall: (fields) => send("recall", inWorkspace(fields)),
  login: ({ token }) => { sessionStorage.token = token.replace(/[^ -~]/g, "").trim(); refresh(); },
};
for (const form of document.forms) {
  form.onsubmit = (event) => {
    event.preventDefault();
    SUBMIT[form.id](Object.fromEntries(new FormData(form)));
  };
}
$("remember").fact.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("remember").requestSubmit();
};
(async function poll() {
  await refresh();
  setTimeout(poll, 1000);
})();
