// The view of the guard. It asks the service once a second, and draws only what it was told.
const CHART_SECONDS = 60, POLL_PATIENCE = 3;
const LONGEST_STEP = POLL_PATIENCE + 2;  // Samples that are further apart are not joined.
const spelledTime = (seconds) => seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`;
// For each chart: its label, its colour, and how to spell a value.
const CHARTS = {
  answered: ["Answered", "good", (n) => `${number(n)} a second`],
  seconds: ["Half of them within", "good", spelledTime],
  refused: ["Refused", "bad", (n) => `${number(n)} a second`],
  waiting: ["Waiting", "note", number],
  memory: ["Memory", "", roughly],
};
// Each has its time. One with no `state` is from when the service didn't answer.
let samples = [];

const total = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

function measured(state, at) {
  const last = samples.at(-1);
  const sample = { at, state, waiting: state.budget.waiting, memory: state.budget.memory, byLimit: {} };
  // There is no rate across an outage or a restart.
  if (last?.state?.started !== state.started || at - last.at > LONGEST_STEP) return sample;
  const answers = state.answers.map(([within, count], index) => [within, count - last.state.answers[index][1]]);
  const answered = answers.at(-1)[1];
  for (const [limit, count] of Object.entries(state.refused)) sample.byLimit[limit] = count - (last.state.refused[limit] ?? 0);
  return {
    ...sample,
    answered: answered / (at - last.at),
    seconds: answered ? answers.find(([, count]) => count >= answered / 2)[0] ?? undefined : undefined,
    refused: total(sample.byLimit) / (at - last.at),
  };
}

function drawChart(key, now, ceiling) {
  const [label, , spell] = CHARTS[key], figure = $(`chart-${key}`);
  const peak = Math.max(0, ...samples.map((sample) => sample[key] ?? 0)), top = Math.max(peak, ceiling ?? 0) || 1;
  const steps = samples.map((sample, index) => {
    if (sample[key] === undefined) return "";
    const before = samples[index - 1], point = `${sample.at - now + CHART_SECONDS} ${1 - sample[key] / top}`;
    return before?.[key] !== undefined && sample.at - before.at <= LONGEST_STEP ? `L${point}` : `M${point}h0`;
  });
  figure.querySelector(".line").setAttribute("d", steps.join(""));
  figure.querySelector(".ceiling").setAttribute("d", ceiling ? `M0 ${1 - ceiling / top}H${CHART_SECONDS}` : "");
  const latest = samples.at(-1)[key], of = ceiling ? `, of a ceiling of ${spell(ceiling)}` : "";
  const value = `${label}: ${latest === undefined ? "–" : spell(latest)}`;
  figure.querySelector("figcaption").replaceChildren(value, element("small", {}, `peak ${spell(peak)}${of}`));
}

function sayHowItHeld(took) {
  const firstAnswer = samples.findIndex((sample) => sample.state);
  const hadOutage = samples.slice(firstAnswer).some((sample, index, all) => sample.state?.started !== all[0].state?.started);
  const wasOver = samples.some(({ state }) => state?.budget.max_memory && state.budget.memory > state.budget.max_memory);
  const troubles = [hadOutage && "it has been down", wasOver && "its memory has passed its ceiling"].filter(Boolean);
  const verdict = troubles.length ? `But ${troubles.join(", and ")}.` : "It has held.";
  $("health").textContent = took === undefined ? "No: it is not answering." : `It is up, and answered this page in ${spelledTime(took)}. ${verdict}`;
  $("health").className = took === undefined ? "bad" : troubles.length ? "note" : "good";
  const byLimit = {};
  for (const sample of samples) {
    for (const [limit, count] of Object.entries(sample.byLimit ?? {})) byLimit[limit] = (byLimit[limit] ?? 0) + count;
  }
  const met = Object.entries(byLimit).filter(([, count]) => count > 0).sort((a, b) => b[1] - a[1]);
  $("refusals").textContent = met.length ? `Refused by ${met.map(([limit, count]) => `${limit} (${number(count)})`).join(", ")}.` : "";
}

function listLimits({ limits: rows, counts, own }) {
  limits = new Map(rows.filter((row) => row.limit).map((row) => [row.limit, row]));
  for (const name of new Set([...own, ...limits.keys()])) {
    const { value, unit, overflow, reason } = limits.get(name), count = counts[name] ?? 0;
    const row = $(name) ?? Object.assign($("limits").insertRow(), { id: name });
    [name, exactly(value, unit), `${count}`, overflow, reason].forEach((content, index) => {
      const cell = row.cells[index] ?? row.insertCell();
      if (cell.textContent !== content) cell.textContent = content;  // Else a selection would be lost.
    });
    row.className = count ? "met" : "";
    if (name in TRIES) $(`cap-${name}`).textContent = exactly(value, unit);
  }
  filterLimits();
}

function filterLimits() {
  const words = $("filter").value.toLowerCase().split(/\s+/), rows = [...$("limits").rows];
  for (const row of rows) row.hidden = !words.every((word) => row.textContent.toLowerCase().includes(word));
  $("no-limits").hidden = rows.some((row) => !row.hidden);
}

async function poll() {
  const asked = performance.now() / 1000;
  const state = await call("limits", undefined, POLL_PATIENCE).catch((failure) => { $("notice").textContent = failure.message; });
  const now = performance.now() / 1000;
  samples = [...samples.filter(({ at }) => at > now - CHART_SECONDS), state ? measured(state, now) : { at: now }];
  if (state) {
    $("notice").textContent = "";
    listLimits(state);
  }
  for (const row of state ? [] : $("limits").rows) row.cells[2].textContent = "–";
  const ceiling = samples.findLast((sample) => sample.state)?.state.budget.max_memory;
  for (const key in CHARTS) drawChart(key, now, key === "memory" ? ceiling : undefined);
  sayHowItHeld(state && now - asked);
  if (!$("login").hidden) $("health").textContent = "It needs its token.";
  setTimeout(poll, 1000);
}

for (const [key, [, className]] of Object.entries(CHARTS)) {
  const figure = element("figure", { id: `chart-${key}`, className });
  figure.innerHTML = `<svg viewBox="0 0 ${CHART_SECONDS} 1" preserveAspectRatio="none" aria-hidden="true"><path class="ceiling"/><path class="line"/></svg><figcaption></figcaption>`;
  $("charts").append(figure);
}
$("filter").oninput = filterLimits;
onSubmit($("login"), ({ token }) => {
  sessionStorage.token = token.replace(/[^ -~]/g, "").trim();
  listFromTheStart();
});
poll();
