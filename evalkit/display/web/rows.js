// Logs or results: filters, headline figures, charts, a page of rows, and one row in full.

import { fill, h, icon } from "./dom.js";
import { chart } from "./chart.js";
import { button, empty, form, iconButton, labelled, pager } from "./controls.js";
import { pill, popover, segments, submit, table } from "./controls.js";
import { revealAnswer } from "./conversation.js";
import { detail } from "./detail.js";
import { filterChips } from "./filters.js";
import { latest } from "./kernel.js";

export function rowsView(view) {
  const { state, ask, guard } = view;
  const chips = h(".ex-row.ex-wrap");
  const tiles = h(".ex-tiles");
  const plot = chart(view, { onZoom: zoomToTime });
  const list = h(".ex-list", { tabIndex: 0, onkeydown: moveSelection });
  const pane = h("aside.ex-detail", { hidden: true });
  const sql = h("input.ex-sql", {
    value: state.sql,
    spellcheck: false,
    "aria-label": "SQL filter",
  });
  let fixed = "";
  let fields = [];
  let ids = [];

  const loadPage = latest(() => ask("page"), drawPage);
  const loadOverview = latest(() => ask("overview"), drawOverview);
  const loadDetail = latest(() => state.row && ask("detail"), drawDetail);

  const refilter = guard((changes) => {
    Object.assign(state, changes, { sql: sql.value, page: 0, row: null });
    return load();
  });
  const turnTo = guard((changes) => {
    Object.assign(state, changes);
    return loadPage();
  });
  const choose = guard((row) => {
    state.row = row;
    markSelection();
    return loadDetail();
  });

  async function load() {
    drawChips();
    // Until a filter has been answered, the rows on screen are those of the one before.
    element.dataset.stale = true;
    // In this order: the page is quicker to find once the overview has counted the rows.
    await Promise.all([loadOverview(), loadPage(), loadDetail()]);
    element.dataset.stale = false;
  }

  function drawChips() {
    const leave = () => refilter({ dataset: null });
    fill(
      chips,
      fixed && h(".ex-chip.ex-fixed", { title: fixed }, h("span.ex-clip", fixed)),
      state.dataset != null &&
        h(
          ".ex-chip",
          h("span.ex-clip", h("strong", "Dataset"), " ", state.dataset),
          iconButton("close", "Leave this dataset", leave),
        ),
      filterChips(view, fields, (filters) => refilter({ filters })),
    );
  }

  async function drawOverview(found) {
    const tile = ({ label, value, note }) =>
      h(".ex-tile", h("span", label), h("strong", value), h("small", note));
    fill(tiles, found?.tiles.map(tile));
    plot.element.hidden = !found;
    if (!found) return;
    const options = found.charts.map((value) => ({ value, label: value }));
    const switchTo = guard((name) => {
      state.chart = name;
      return loadOverview();
    });
    await plot.draw(found.figure, segments(options, found.chart, switchTo));
  }

  function zoomToTime(from, to) {
    const values = [from, to].map((time) => time.slice(0, 19));
    const others = state.filters.filter(({ field }) => field !== "created_at");
    refilter({ filters: [...others, { field: "created_at", operator: "between", values }] });
  }

  function drawPage(page) {
    state.page = page.page;
    ids = page.rows.map(({ id }) => id);
    if (!page.total) return fill(list, empty(...page.advice));
    const column = ({ name, kind }) => ({
      "data-kind": kind,
      "data-column": name,
      "data-sorted": state.sort === name,
    });
    const header = ({ name, label, kind }) => {
      const sorted = state.sort === name;
      const descending = sorted ? !state.descending : kind !== "text";
      const direction = state.descending ? "descending" : "ascending";
      return h(
        "th",
        { ...column({ name, kind }), "aria-sort": sorted ? direction : null },
        h("button", { onclick: () => turnTo({ sort: name, descending, page: 0 }) }, label),
      );
    };
    const cell = ({ text, tone, mark }, place) =>
      h(
        "td",
        { ...column(page.columns[place]), title: text },
        mark ? icon(mark) : tone ? pill(text, tone) : text,
      );
    const row = ({ id, cells }) => h("tr", { onclick: () => choose(id) }, cells.map(cell));
    const scrolled = list.firstChild?.scrollLeft;
    fill(
      list,
      table(page.columns.map(header), page.rows.map(row)),
      pager(page, (number) => turnTo({ page: number })),
    );
    list.firstChild.scrollLeft = scrolled;
    markSelection();
  }

  function markSelection() {
    list.querySelectorAll("tbody tr").forEach((row, place) => {
      row.setAttribute("aria-selected", ids[place] === state.row);
    });
  }

  function moveSelection(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    choose(ids[ids.indexOf(state.row) + step] ?? state.row);
  }

  function drawDetail(row) {
    pane.hidden = !row;
    if (!row) return;
    const onFeedback = guard(async (value) => {
      await ask("feedback", { row_id: row.id, value });
      await Promise.all([loadDetail(), loadOverview(), loadPage()]);
    });
    fill(pane, detail(row, { onFeedback, onClose: () => choose(null) }));
    revealAnswer(pane.lastChild);
  }

  function saveForm(close) {
    const name = h("input", { required: true });
    const clash = h(".ex-stack");
    const save = guard(async (replace) => {
      const chosen = name.value;
      if (sql.value !== state.sql) await refilter();
      if (await ask("save", { name: chosen, replace })) {
        close();
        view.notify(`Saved as “${chosen}”. It will follow new rows that match.`, "good");
      } else {
        const note = h("p.ex-note", `A dataset named “${chosen}” exists.`);
        fill(
          clash,
          note,
          button("Replace it", () => save(true)),
        );
      }
    });
    name.oninput = () => fill(clash);
    return form(".ex-stack", () => save(false), labelled("Name", name), submit("Save"), clash);
  }

  const element = h(
    ".ex-view.ex-rows",
    chips,
    h(
      ".ex-row",
      form(".ex-where", refilter, h("span", "where"), sql, h("kbd", "Enter")),
      popover(button("Save as dataset"), saveForm),
    ),
    tiles,
    plot.element,
    h(".ex-split", list, pane),
  );

  async function refresh() {
    const controls = await ask("controls");
    ({ fields, fixed } = controls);
    sql.placeholder = controls.example;
    await load();
  }
  return { element, refresh };
}
