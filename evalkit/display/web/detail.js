// One log or result in full, beside the table.

import { h } from "./dom.js";
import { iconButton } from "./controls.js";
import { conversation, facts, folded, score, turn } from "./conversation.js";

const section = (title, items, content) => items.length > 0 && [h("h4", title), content];

export function detail(row, { onFeedback, onClose }) {
  const thumb = (name, value) => {
    const pressed = row.feedback === value;
    return iconButton(name, `Thumbs ${name}`, () => onFeedback(pressed ? null : value), {
      "aria-pressed": pressed,
    });
  };
  return [
    h(
      "header.ex-row",
      h("strong.ex-clip.ex-grow", { title: row.title }, row.title),
      thumb("up", 1),
      thumb("down", -1),
      iconButton("close", "Close", onClose),
    ),
    h(
      ".ex-detail-body",
      conversation(row.turns),
      row.references.map(turn),
      section("Metrics", row.scores, row.scores.map(score)),
      section("Metadata", row.metadata, facts(row.metadata)),
      section("Details", row.facts, facts(row.facts)),
      row.bodies.map(([name, text]) => folded(name, h("pre", text))),
    ),
  ];
}
