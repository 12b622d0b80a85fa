// Pass rates down the tree of scenario names. See views/scenarios.py for the data.

import { count, fill, h, icon } from "./dom.js";
import { button, table } from "./controls.js";

const COUNTS = ["passed", "failed", "errors", "unscored", "cases", "cases_passed"];
const FIRST = 40;
const MORE = 100;

/** A node's counts, added up over some of the tree's groups. */
export function outcomes(node, groups) {
  const sum = Object.fromEntries(COUNTS.map((key) => [key, 0]));
  for (const [group, ...counts] of node.outcomes) {
    if (groups.includes(group)) COUNTS.forEach((key, place) => (sum[key] += counts[place]));
  }
  return { ...sum, share: sum.cases ? sum.cases_passed / sum.cases : null };
}

/** Neither a lone failure nor a lone pass is rounded away. */
function percent(share) {
  if (share === null) return "–";
  const whole = Math.round(100 * share);
  return `${share > 0 && share < 1 ? Math.min(99, Math.max(1, whole)) : whole}%`;
}

/**
 * Draw the tree in `holder`, with `columns` of [{label, groups}]. It changes `state.expanded` and
 * `state.listed`, and then calls `onChange`. `onName` and `onCell` make those parts buttons, `keep`
 * chooses the nodes to list, and `fixed` says that the tree has all that can be listed.
 */
export function drawScenarios(holder, root, columns, state, options) {
  const { onChange, onName, onCell, keep = () => true, chosen, fixed, marksFalls } = options;

  function toggle({ path }) {
    const others = state.expanded.filter((other) => other !== path);
    state.expanded = others.length < state.expanded.length ? others : [...others, path];
    onChange();
  }

  function cells(node, name) {
    let before = null;
    return columns.map((column) => {
      const sum = outcomes(node, column.groups);
      const fell = marksFalls && sum.share !== null && sum.share < before - 1e-9;
      before = sum.share ?? before;
      const rate = [
        h("span", percent(sum.share), fell && " ▼", sum.errors > 0 && " ✕"),
        sum.share !== null && h("progress", { value: sum.share }),
      ];
      const title = COUNTS.slice(0, 4)
        .map((key) => `${count(sum[key])} ${key}`)
        .join(", ");
      const ran = sum.passed + sum.failed + sum.errors + sum.unscored > 0;
      const label = { "aria-label": `${name} in ${column.label}: ${percent(sum.share)}` };
      return h(
        "td.ex-rate",
        { title, "data-tone": fell ? "bad" : null },
        onCell && ran ? button(rate, () => onCell(node, column), label) : h("div", rate),
      );
    });
  }

  function rows(node, depth) {
    const isRoot = node === root;
    const open = isRoot || state.expanded.includes(node.path);
    const name = isRoot ? "All scenarios" : node.path.split(".").pop() || "(unnamed)";
    const isBranch = !isRoot && node.is_branch;
    const arrow = button(icon(open ? "open" : "right"), () => toggle(node), {
      "aria-expanded": open,
      "aria-label": `Scenarios under ${node.path}`,
    });
    const onClick = onName?.(node) ?? (isBranch && (() => toggle(node)));
    const first = h(
      "td.ex-node",
      { style: `--depth: ${Math.max(0, depth - 1)}`, title: node.path },
      h(".ex-row", isBranch && arrow, onClick ? button(name, onClick) : h("span", name)),
    );
    const attributes = {
      "data-node": isRoot ? "root" : isBranch ? "branch" : "case",
      "aria-current": node.path === chosen,
    };
    const own = h("tr", attributes, first, cells(node, name));
    return open ? [own, below(node, depth + 1)] : own;
  }

  function below(node, depth) {
    const children = node.children.filter(keep);
    const listed = state.listed[node.path] > 0 ? state.listed[node.path] : FIRST;
    const unlisted = Math.max(0, children.length - listed);
    const showMore = () => {
      state.listed = { ...state.listed, [node.path]: listed + MORE };
      onChange();
    };
    const more = count(unlisted + node.left_out);
    const last =
      unlisted || !fixed
        ? button(`Show more of the other ${more}`, showMore, { "aria-label": "Show more" })
        : h("span", `${more} more, counted above`);
    const cell = h("td.ex-node", { style: `--depth: ${depth - 1}` }, h(".ex-row", last));
    return [
      children.slice(0, listed).map((child) => rows(child, depth)),
      unlisted + node.left_out > 0 &&
        h("tr", { "data-node": "more" }, cell, h("td", { colSpan: columns.length })),
    ];
  }

  const headers = columns.map(({ label, short }) =>
    h("th.ex-wraps", { title: label }, short ?? label),
  );
  const scrolled = holder.firstChild?.scrollLeft;
  holder.classList.add("ex-tree");
  fill(holder, table([h("th", "Scenario"), headers], rows(root, 0)));
  holder.firstChild.scrollLeft = scrolled ?? holder.firstChild.scrollWidth; // At first, the newest.
}
