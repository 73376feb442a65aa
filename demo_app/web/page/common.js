// What the other scripts share: calling the service, and showing what it said.
"use strict";
const PATIENCE_SECONDS = 10;
const UNITS = [["GiB", 2 ** 30], ["MiB", 2 ** 20], ["KiB", 2 ** 10]];
const $ = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 1 });
const counted = (count, one, many) => `${number(count)} ${count === 1 ? one : many}`;
const workspace = () => $("workspace").value.trim() || "default";
let limits = new Map();  // The rows of /limits, by name.

// A cap is shown exactly.
function exactly(value, unit) {
  if (value === null) return "off";
  const [name, size] = UNITS.find(([, s]) => unit === "bytes" && value && value % s === 0) ?? [unit, 1];
  return `${(value / size).toLocaleString("en")} ${name}`;
}

function roughly(bytes) {
  const [name, size] = UNITS.find(([, s]) => bytes >= s) ?? ["bytes", 1];
  return `${number(bytes / size)} ${name}`;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);  // as text, never as markup
  return made;
}

// The second click of a double click does nothing, since the button may mean something else by then.
function button(label, work, properties = {}) {
  let isBusy = false;
  async function onclick(event) {
    if (event.detail > 1 || isBusy) return;
    isBusy = true;
    await work(event.target).finally(() => { isBusy = false; });
  }
  return element("button", { onclick, ...properties }, label);
}

// Its message says what happened, and what to do. `raw` is the service's answer, if there was one.
class Failure extends Error {
  constructor(message, raw) {
    super(message);
    this.raw = raw;
  }
}

async function call(path, body, seconds = PATIENCE_SECONDS) {
  const headers = sessionStorage.token ? { authorization: `Bearer ${sessionStorage.token}` } : {};
  const sent = body && { method: "POST", body: typeof body === "string" ? body : JSON.stringify(body) };
  let response, text;
  try {
    response = await fetch(path, { headers, signal: AbortSignal.timeout(seconds * 1000), ...sent });
    text = await response.text();
  } catch (error) {
    throw new Failure(error.name === "TimeoutError"
      ? `No answer: timed out after ${seconds} seconds. The service may be busy, so try again.`
      : "The service can't be reached. Check that it is running (make demo), and try again.");
  }
  $("login").hidden = response.status !== 401;
  if (response.status === 401) {
    throw new Failure(headers.authorization ? "That token is wrong. Enter the one that the service was started with." : "Enter this store's token.");
  }
  let result = null;
  try {
    result = JSON.parse(text);
  } catch {
    // It is not ours, which the last lines report.
  }
  if (result && response.ok) return result;
  if (result?.detail) throw new Failure(result.detail, result);
  const advice = response.status === 413 ? "Raise the proxy's limit for bodies." : "Check that the service is running behind it.";
  throw new Failure(`A proxy answered ${response.status} in place of the service. ${advice}`);
}

// A sentence, with the raw answer one click away.
function show(place, sentence, kind = "", raw = undefined) {
  place.replaceChildren(element("p", { className: kind }, sentence));
  if (raw === undefined) return;
  const text = element("pre");
  const ontoggle = () => { text.textContent ||= JSON.stringify(raw, null, 2); };
  place.append(element("details", { ontoggle }, element("summary", {}, "Raw answer"), text));
}

function onSubmit(form, work) {
  form.onsubmit = (event) => {
    event.preventDefault();
    work(Object.fromEntries(new FormData(form)));
  };
}
