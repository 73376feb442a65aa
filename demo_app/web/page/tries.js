// Requests that are at a cap, or one past it.

// Each text is new, so that forgetting it can't touch a memory of the user's own.
const fresh = (size) => `a${crypto.getRandomValues(new BigUint64Array(1))}`.padEnd(size, "x").slice(0, size);
// Base64 comes in fours. Line ends, which the service allows, make up any other size.
const media = (size) => ({ media: { mime: "image/png", bytes_b64: fresh(size - size % 4) + "\n".repeat(size % 4) } });
// What is stored also expires, in case the page is closed before it can be forgotten.
const remember = (given) => ["remember", { ...given, embed: false, ttl_seconds: 60 }];
const compile = (fragments) => ["compile_context", { query: "demo", token_budget: 100, fragments, ttl_seconds: 60 }];

function allMedia(total) {
  const most = limits.get("MAX_MEDIA_BYTES").value;
  return Array.from({ length: Math.ceil(total / most) }, (_, index) => media(Math.min(most, total - index * most)));
}

// For each cap: its label, and a request that uses n of it.
const TRIES = {
  MAX_FACT_BYTES: ["A fact", (n) => remember({ fact: fresh(n) })],
  MAX_METADATA_BYTES: ["Its metadata", (n) => remember({ fact: fresh(20), metadata: { m: fresh(Math.max(n - '{"m":""}'.length, 0)) } })],
  MAX_QUERY_CHARS: ["A query", (n) => ["recall", { query: fresh(n) }]],
  MAX_FRAGMENTS: ["Fragments", (n) => compile(Array(n).fill({ content: fresh(20) }))],
  MAX_FRAGMENT_BYTES: ["One fragment", (n) => compile([{ content: fresh(n) }])],
  MAX_MEDIA_BYTES: ["An image", (n) => compile([media(n)])],
  MAX_TOTAL_MEDIA_BYTES: ["All images", (n) => compile(allMedia(n))],
  MAX_RECALL_LIMIT: ["Recall's limit", (n) => ["recall", { query: "demo", limit: n }]],
};

async function attempt(name, extra, place) {
  const where = workspace();
  if (!limits.has(name)) return show(place, "The limits haven't been read from the service yet.", "bad");
  const [operation, body] = TRIES[name][1](limits.get(name).value + extra);
  show(place, `Sending to “${where}”…`);
  try {
    const raw = await call(operation, { ...body, workspace: where });
    const stored = [...raw.new ? [raw.id] : [], ...raw.retrieval_handles ?? []];
    await Promise.all(stored.map((id) => call("forget", { id, workspace: where })));
    const [clamp] = Object.entries(raw.clamped ?? {});
    const how = clamp ? `, with ${clamp[0].slice(1)} lowered to ${number(clamp[1])}` : "";
    show(place, `Admitted in “${where}”${how}.`, clamp ? "note" : "good", raw);
  } catch (failure) {
    show(place, `${failure.raw?.rule ? "Refused" : "Failed"} in “${where}”: ${failure.message}`, "bad", failure.raw);
  }
}

for (const [name, [label]] of Object.entries(TRIES)) {
  const place = element("div", { id: `tried-${name}`, role: "status" });
  const title = element("span", {}, label, element("small", { id: `cap-${name}` }));
  const buttons = ["At the cap", "One past"].map((text, extra) =>
    button(text, () => attempt(name, extra, place), { ariaLabel: `${text}: ${name}` }));
  $("tries").append(element("li", {}, element("div", { className: "row" }, title, ...buttons), place));
}
