// Builds the report from the JSON in the page. Data only ever becomes text nodes.
"use strict";

/**
 * @typedef {{kind: string, title: string, advice: string, is_grave: boolean, total: number}} Kind
 * @typedef {{kind: string, node: string, count: number, first: number, last: number,
 *   sources: string[], id: string, what: string}} Found
 * @typedef {{node: string, instance: string, group: string, proof: string, agent: string,
 *   renewed: number, issued: number, expires: number | null, is_revoked: boolean,
 *   attestation: string | null}} Machine
 * @typedef {{time: number, id: string, event: string, node: string, source: string, what: string}} Entry
 * @typedef {{title: string, now: number, records: number, node_count: number,
 *   integrity: {is_intact: boolean | null, lines: string[]},
 *   timeline: {step: number, counts: Record<string, number[]>, span: number[] | null},
 *   reasons: Record<string, number>, agents: Record<string, number>,
 *   coverage: Record<string, Record<string, number>>,
 *   kinds: Kind[], findings: Found[], nodes: Machine[], recent: Entry[]}} Data
 */
/**
 * @template Row
 * @typedef {{name: string, value: (row: Row) => string | number, style?: string,
 *   tone?: (row: Row) => string}} Column
 */

/** @type {Data} */
const data = JSON.parse(part("#data").textContent || "");
const search = /** @type {HTMLInputElement} */ (part("#search"));
const NUMBERS = new Intl.NumberFormat("en");

/** @param {string} selector @returns {HTMLElement} */
function part(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {string} className @param {(string | Node)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/** @param {string | number} value @returns {string} */
function shown(value) {
  return typeof value === "number" ? NUMBERS.format(value) : value;
}

/** @param {number} second @returns {string} */
function time(second) {
  return new Date(second * 1000).toISOString().slice(0, 19).replace("T", " ");
}

/** @param {number[]} numbers @returns {number} */
function sum(numbers) {
  return numbers.reduce((total, number) => total + number, 0);
}

/** @param {string[]} names @param {HTMLElement[]} rows @returns {HTMLElement} */
function plainTable(names, rows) {
  const head = make("thead", "", make("tr", "", ...names.map((name) => make("th", "", name))));
  return make("div", "scroll", make("table", "", head, make("tbody", "", ...rows)));
}

/**
 * Adds a paginated table that the search box filters.
 * @template Row
 * @param {string} selector @param {Row[]} rows @param {Column<Row>[]} columns
 * @param {{size: number, none: string, by: string, explain?: (choice: string) => string}} options
 *   `by` names the column that gets a filter.
 * @returns {void}
 */
function table(selector, rows, columns, { size, none, by, explain }) {
  const section = part(selector);
  if (rows.length === 0) return section.append(make("p", "quiet", none));
  const all = rows.map((row) => {
    const values = columns.map((column) => column.value(row));
    return { row, values, text: values.join(" ").toLowerCase() };
  });
  const filtered = columns.findIndex((column) => column.name === by);
  const choice = make("select", "", new Option(`${by}: all`, ""));
  choice.setAttribute("aria-label", `Filter by ${by}`);
  new Set(all.map(({ values }) => String(values[filtered]))).forEach((value) => choice.add(new Option(value)));
  const [back, next] = [make("button", "", "Previous"), make("button", "", "Next")];
  const [status, note] = [make("span", "quiet"), make("p", "quiet")];
  status.setAttribute("role", "status");
  const grid = plainTable(columns.map(() => ""), []);
  let page = 0;

  /** @param {number} wanted @returns {void} */
  function draw(wanted) {
    const words = search.value.toLowerCase().split(/\s+/);
    const hits = all.filter(
      ({ values, text }) =>
        (!choice.value || values[filtered] === choice.value) && words.every((word) => text.includes(word)),
    );
    const last = Math.max(0, Math.ceil(hits.length / size) - 1);
    page = Math.min(Math.max(wanted, 0), last);
    const lines = hits.slice(page * size, (page + 1) * size).map(({ row, values }) => {
      const cells = columns.map(({ style, tone }, at) =>
        make("td", `${style || ""} ${tone ? tone(row) : ""}`, shown(values[at])),
      );
      return make("tr", "", ...cells);
    });
    grid.querySelector("tbody")?.replaceChildren(...lines);
    const range = `${shown(page * size + 1)} to ${shown(page * size + lines.length)} of ${shown(hits.length)}`;
    status.textContent = hits.length ? range : "Nothing matches";
    // The `disabled` attribute is avoided because it would drop the keyboard focus.
    back.setAttribute("aria-disabled", String(page === 0));
    next.setAttribute("aria-disabled", String(page === last));
    note.textContent = explain ? explain(choice.value) : "";
  }

  const heads = Array.from(grid.querySelectorAll("th"));
  heads.forEach((head, at) => {
    const button = head.appendChild(make("button", "", columns[at].name));
    button.addEventListener("click", () => {
      const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      heads.forEach((other) => other.removeAttribute("aria-sort"));
      head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      all.sort((a, b) => sign * (Number(a.values[at] > b.values[at]) - Number(a.values[at] < b.values[at])));
      draw(0);
    });
  });
  back.addEventListener("click", () => draw(page - 1));
  next.addEventListener("click", () => draw(page + 1));
  choice.addEventListener("change", () => draw(0));
  search.addEventListener("input", () => draw(0));
  section.append(make("div", "controls", choice, back, next, status), note, grid);
  draw(0);
}

/** @param {string} selector @param {string} name @param {Record<string, number>} counts @returns {void} */
function meters(selector, name, counts) {
  const sorted = Object.entries(counts).sort((a, b) => b[1] - a[1]);
  const rows = sorted.map(([key, count]) => {
    const bar = make("span", "");
    bar.style.width = `${(100 * count) / sorted[0][1]}%`;
    return make("tr", "", make("td", "", key), make("td", "number", shown(count)), make("td", "meter", bar));
  });
  part(selector).append(rows.length ? plainTable([name, "Count", "Share"], rows) : make("p", "quiet", "None."));
}

/** @returns {void} */
function showHeading() {
  const { title, timeline, integrity, records, now, kinds, agents } = data;
  document.title = part("#title").textContent = `nodeproof audit report: ${title}`;
  const span = timeline.span ? ` from ${timeline.span.map(time).join(" to ")}` : "";
  part("#span").textContent = `${shown(records)} records${span}. As of ${time(now)}. Times are UTC.`;
  const [tone, verdict] =
    integrity.is_intact === null
      ? ["warn", "This log was not verified."]
      : integrity.is_intact
        ? ["good", "The log is intact and signed."]
        : ["bad", "The log is damaged. What follows may be false or incomplete."];
  part("#integrity summary").append(make("span", tone, verdict));
  part("#integrity pre").textContent = integrity.lines.join("\n");
  part("#integrity").toggleAttribute("open", !integrity.is_intact);

  const steps = Object.values(timeline.counts);
  /** @type {[string, number][]} */
  const totals = [
    ["Findings", sum(kinds.map((kind) => kind.total))],
    ["Live nodes", sum(Object.values(agents))],
    ["First joins", sum(steps.map((counts) => counts[0]))],
    ["Renewals", sum(steps.map((counts) => counts[1]))],
    ["Refusals", sum(steps.map((counts) => counts[2]))],
  ];
  totals.forEach(([name, total]) => part("#totals").append(make("div", "", make("dt", "", name), make("dd", "", shown(total)))));
}

/** @returns {void} */
function showFindings() {
  const kinds = Object.fromEntries(data.kinds.map((kind) => [kind.kind, kind]));
  const listed = sum(data.findings.map((found) => found.count));
  const left = sum(data.kinds.map((kind) => kind.total)) - listed;
  const overview = data.kinds.map(({ title, total }) => `${title}: ${shown(total)}.`).join(" ");
  const more = left ? ` The oldest ${shown(left)} are not listed: use nodeproof audit query --findings.` : "";
  table("#findings", data.findings, [
    { name: "Kind", value: (row) => kinds[row.kind].title, tone: (row) => (kinds[row.kind].is_grave ? "bad" : "warn") },
    { name: "Node", value: (row) => row.node, style: "name" },
    { name: "Times", value: (row) => row.count, style: "number" },
    { name: "Last", value: (row) => time(row.last) },
    { name: "From", value: (row) => row.sources.join(" "), style: "name" },
    { name: "What", value: (row) => row.what, style: "long" },
    { name: "ID", value: (row) => row.id, style: "code" },
  ], {
    size: 8,
    none: "No impersonation attempt, identity conflict or boot change.",
    by: "Kind",
    explain: (title) => data.kinds.find((kind) => kind.title === title)?.advice || overview + more,
  });
}

/** @returns {void} */
function showTimeline() {
  const { step, counts, span } = data.timeline;
  if (!span) return part("#timeline").append(make("p", "quiet", "None."));
  const first = Math.floor(span[0] / step) * step;
  const starts = Array.from({ length: Math.floor((span[1] - first) / step) + 1 }, (_, at) => first + at * step);
  const length = step < 3600 ? `${step / 60} min` : step < 86400 ? `${step / 3600} h` : `${step / 86400} d`;
  const [styles, names] = [["first", "renewal", "refusal"], ["First joins", "Renewals", "Refusals"]];
  /** @type {(start: number) => number[]} */
  const at = (start) => counts[start] || [0, 0, 0];
  // Each chart has its own scale, so that a flood of refusals does not flatten the joins.
  for (const series of [[0, 1], [2]]) {
    const peak = Math.max(...starts.map((start) => sum(series.map((index) => at(start)[index]))));
    const columns = starts.map((start) => {
      const bars = series.filter((index) => at(start)[index]).map((index) => {
        const bar = make("span", styles[index]);
        bar.style.height = `max(1px, ${(100 * at(start)[index]) / peak}%)`;
        return bar;
      });
      const column = make("div", "", ...bars);
      column.title = [time(start), ...series.map((index) => `${names[index]}: ${shown(at(start)[index])}`)].join("\n");
      return column;
    });
    const [chart, scale] = [make("div", "chart", ...columns), `at most ${shown(peak)} in ${length}`];
    chart.setAttribute("role", "img");
    chart.setAttribute("aria-label", `${series.map((index) => names[index]).join(" and ")}: ${scale}`);
    const keys = series.map((index) => make("span", "", make("i", styles[index]), names[index]));
    part("#timeline").append(make("p", "legend", ...keys, make("span", "quiet", scale)), chart);
  }
  const rows = starts.map((start) => make("tr", "", ...[time(start), ...at(start)].map((cell) => make("td", "", shown(cell)))));
  part("#timeline").append(
    make("p", "ends quiet", ...span.map((end) => make("span", "", time(end)))),
    make("details", "", make("summary", "quiet", "As a table"), plainTable(["From", ...names], rows)),
  );
}

/** @returns {void} */
function showCoverage() {
  const groups = Object.entries(data.coverage);
  const proofs = [...new Set(groups.flatMap(([, counts]) => Object.keys(counts)))].sort();
  const rows = groups.map(([group, counts]) => {
    const nodes = sum(Object.values(counts));
    const attested = sum(proofs.filter((proof) => proof.startsWith("tpm")).map((proof) => counts[proof] || 0));
    const cells = [group, nodes, `${Math.floor((100 * attested) / nodes)}%`, ...proofs.map((proof) => counts[proof] || 0)];
    return make("tr", "", ...cells.map((cell) => make("td", "", shown(cell))));
  });
  const names = ["Group", "Live nodes", "With a TPM", ...proofs];
  part("#coverage").append(rows.length ? plainTable(names, rows) : make("p", "quiet", "No live node."));
}

/** An agent renews halfway through a certificate's life, so a quarter left means that it failed.
 * @param {Machine} row @returns {string} */
function state({ is_revoked, issued, expires }) {
  if (is_revoked) return "revoked";
  if (expires === null) return "has a token";
  if (expires <= data.now) return "expired";
  return expires - data.now < (expires - issued) / 4 ? "near expiry" : "live";
}

/** @returns {void} */
function showNodes() {
  /** @type {Record<string, string>} */
  const tones = { revoked: "bad", expired: "bad", "near expiry": "warn", bad: "bad", stale: "warn" };
  /** @type {Column<Machine>[]} */
  const columns = [
    { name: "Node", value: (row) => row.node, style: "name" },
    { name: "State", value: state, tone: (row) => tones[state(row)] || "" },
    { name: "Expires", value: (row) => (row.expires === null ? "" : time(row.expires)) },
    { name: "Last join", value: (row) => time(row.renewed) },
    { name: "Group", value: (row) => row.group },
    { name: "Proof", value: (row) => row.proof },
    { name: "Attestation", value: (row) => row.attestation || "", tone: (row) => tones[row.attestation || ""] || "" },
    { name: "Agent", value: (row) => row.agent },
    { name: "Instance", value: (row) => row.instance, style: "long" },
  ];
  const late = data.nodes.filter((row) => ["expired", "near expiry"].includes(state(row)));
  const rule = "Under a quarter of their life is left, or they ended in the last week. The node is gone, or cannot renew.";
  table("#expiring", late, columns, { size: 10, none: "None.", by: "State", explain: () => rule });
  const cut = data.node_count > data.nodes.length ? `Of ${shown(data.node_count)} nodes, only those that expire first are shown.` : "";
  table("#nodes", data.nodes, columns, { size: 15, none: "None.", by: "Group", explain: () => cut });
}

/** @returns {void} */
function showRecords() {
  const cut = data.records > data.recent.length ? `The latest ${shown(data.recent.length)}; nodeproof audit query searches all. ` : "";
  table("#recent", data.recent, [
    { name: "Time", value: (row) => time(row.time) },
    { name: "Event", value: (row) => row.event, tone: (row) => (["refused", "denied"].includes(row.event) ? "bad" : "") },
    { name: "Node", value: (row) => row.node, style: "name" },
    { name: "From", value: (row) => row.source },
    { name: "What", value: (row) => row.what, style: "long" },
    { name: "ID", value: (row) => row.id, style: "code" },
  ], { size: 25, none: "None.", by: "Event", explain: () => `${cut}To explain a record: nodeproof audit explain ID.` });
}

/** @param {boolean} isDark @returns {void} */
function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  part("#theme").setAttribute("aria-pressed", String(isDark));
}

showHeading();
showFindings();
showTimeline();
meters("#reasons", "Reason", data.reasons);
showCoverage();
meters("#agents", "Version", data.agents);
showNodes();
showRecords();
part("#theme").setAttribute("aria-pressed", String(matchMedia("(prefers-color-scheme: dark)").matches));
part("#theme").addEventListener("click", () => setTheme(part("#theme").getAttribute("aria-pressed") !== "true"));
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
