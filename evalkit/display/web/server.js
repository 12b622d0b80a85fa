// The explorer in a page of its own, which `evalkit view` serves.

import { explorer } from "./explorer.js";

const STOPPED = "evalkit view has stopped. Run it again, and open the address that it prints.";
let queue = Promise.resolve();

async function post(body) {
  // The address holds the token.
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body };
  const response = await fetch(`/ask${location.search}`, options).catch(() => null);
  if (!response || response.status === 403) throw new Error(STOPPED);
  const { result, error } = await response.json();
  if (error) throw new Error(error);
  return result;
}

explorer(document.querySelector("main"), {
  links: true,
  waiting: "Working…",
  loadPlotly: () => import(`/plotly.js${location.search}`),
  // One at a time and in order, as a kernel would take them.
  send(request) {
    const body = JSON.stringify(request);
    return (queue = queue.catch(() => {}).then(() => post(body)));
  },
});
