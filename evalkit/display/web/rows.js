// Logs, results, steps or sessions: filters, headline figures, charts, a page of rows, and one row in full.

import { fill, h, icon, latest } from "./dom.js";
import { addToCases } from "./cases.js";
import { chart } from "./chart.js";
import { button, empty, form, iconButton, labelled, pager } from "./controls.js";
import { pill, popover, segments, submit, table, tiles } from "./controls.js";
import { revealAnswer, rowDetail } from "./detail.js";
import { filterChips } from "./filters.js";

export function rowsView(view) {
  const { state, ask, guard } = view;
  const chips = h(".ex-row.ex-wrap");
  const figures = h(".ex-headlines");
  const plot = chart(view, { onZoom: zoomToTime });
  const list = h(".ex-list", { tabIndex: 0 });
  const pane = h("aside.ex-detail", { hidden: true });
  const sql = h("input.ex-sql", {
    value: state.sql,
    spellcheck: false,
    "aria-label": "SQL filter",
  });
  let fixed = "";
  let fields = [];
  let ids = [];
  let lastPage = 0;
  let detailed; // The id of the row in the pane.
  const saveButton = button("Save as dataset");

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
    try {
      await Promise.all([loadOverview(), loadPage(), loadDetail()]);
      saveButton.disabled = false;
    } catch (error) {
      saveButton.disabled = true;
      throw error;
    }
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
    fill(figures, found && tiles(found.tiles));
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
    lastPage = Math.ceil(page.total / page.size) - 1;
    ids = page.rows.map(({ id }) => id);
    if (!page.total) return fill(list, empty(...page.advice));
    const column = ({ name, kind }) => ({
      "data-kind": kind,
      "data-column": name,
      "data-sorted": state.sort === name,
    });
    const header = ({ name, label, kind }) => {
      const sorted = state.sort === name;
      const descending = sorted ? !state.descending : kind === "number" || kind === "time";
      const direction = state.descending ? "descending" : "ascending";
      return h(
        "th",
        { ...column({ name, kind }), "aria-sort": sorted ? direction : null },
        h("button", { onclick: () => turnTo({ sort: name, descending, page: 0 }) }, label),
      );
    };
    const cell = ({ text, whole, tone, mark }, place) =>
      h(
        "td",
        { ...column(page.columns[place]), title: whole ?? text },
        mark ? icon(mark) : tone ? pill(text, tone) : whole ? h("div", text) : text,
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

  /** ↑ and ↓ go from row to row and on to the next page, from the table and from the pane. */
  const stepTo = guard(async (step) => {
    let row = ids[ids.indexOf(state.row) + step];
    const page = state.page + step;
    if (!row && ids.includes(state.row) && page >= 0 && page <= lastPage) {
      await turnTo({ page });
      row = ids.at(step > 0 ? 0 : -1);
    }
    if (row) await choose(row);
  });

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.target.closest(".ex-popover")) return;
    if (event.key === "Escape" && state.row) choose(null);
    else if (step && !event.target.closest(".ex-detail-body")) stepTo(step);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  function drawDetail(row) {
    if (!row && pane.contains(pane.getRootNode().activeElement))
      list.focus({ preventScroll: true });
    pane.hidden = !row;
    if (!row) return (detailed = null);
    const thumb = (name, value) => {
      const pressed = row.feedback === value;
      const give = guard(async () => {
        await ask("feedback", { row_id: row.id, value: pressed ? null : value });
        await Promise.all([loadDetail(), loadOverview(), loadPage()]);
      });
      return iconButton(name, `Thumbs ${name}`, give, { "aria-pressed": pressed });
    };
    const scrolled = pane.lastChild?.scrollTop;
    fill(
      pane,
      h(
        "header.ex-row",
        h("strong.ex-text.ex-grow", row.title),
        addToCases(view, row.id),
        "feedback" in row && [thumb("up", 1), thumb("down", -1)],
        iconButton("close", "Close", () => choose(null)),
      ),
      h(".ex-detail-body", rowDetail(view, row)),
    );
    if (detailed === row.id) pane.lastChild.scrollTop = scrolled;
    else revealAnswer(pane.lastChild);
    if (view.width() < 900) pane.firstChild.scrollIntoView({ block: "nearest" }); // It is below.
    detailed = row.id;
  }

  function saveForm(close) {
    const name = h("input", { required: true });
    const clash = h(".ex-stack");
    const save = guard(async (replace) => {
      const chosen = name.value.trim();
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
      popover(saveButton, saveForm),
    ),
    figures,
    plot.element,
    h(".ex-split", { onkeydown }, list, pane),
  );

  async function refresh() {
    const controls = await ask("controls");
    ({ fields, fixed } = controls);
    sql.placeholder = controls.example;
    await load();
  }
  return { element, refresh };
}
