// The frame around a set of views: tabs, notices, and the address of what is on screen.
//
// A host gives it `send`, which takes {view, action, state, args, width} and resolves to the result.
// Each view is a function that takes a `view` (see `show`) and returns {element, refresh}.

import { fill, h } from "./dom.js";
import { iconButton } from "./controls.js";

// The widths that figures are laid out for, as in charts/theme.py.
const layoutFor = (pixels) => (pixels < 520 ? 320 : pixels < 860 ? 600 : 900);
// Back undoes the first change to these, but does not step through each one after it.
const PASSING = ["row", "position", "search", "name", "judge", "budget_usd", "expanded", "listed"];

/** Jupyter takes keys such as Y, D and ↓ as commands for the cell, unless the focus itself says no. */
const keepKeys = ({ target }) => target.setAttribute("data-lm-suppress-shortcuts", true);

/** What Enter does in any other page. Inside a cell, JupyterLab cancels it. */
function submitOnEnter(event) {
  const input = event.target;
  if (event.key !== "Enter" || event.isComposing || input.tagName !== "INPUT") return;
  event.preventDefault();
  if (input.form) input.form.requestSubmit();
  else input.blur();
}

/** A view and what its state changes of the default, as the part of an address after the #. */
function linkTo(name, state, defaults) {
  const changed = Object.entries(state)
    .map(([key, value]) => [key, JSON.stringify(value)])
    .filter(([key, text]) => text !== JSON.stringify(defaults[key]));
  return `#${name}${changed.length ? "?" : ""}${new URLSearchParams(changed)}`;
}

function readLink(link) {
  const [name, query] = link.slice(1).split("?");
  return [name, new Map(new URLSearchParams(query))];
}

function remember(link, replace) {
  if (link === location.hash) return;
  const [[oldName, old], [name, now]] = [location.hash, link].map(readLink);
  const same = (key) =>
    old.get(key) === now.get(key) || (PASSING.includes(key) && old.has(key) && now.has(key));
  const passing = name === oldName && [...old.keys(), ...now.keys()].every(same);
  history[replace || passing ? "replaceState" : "pushState"](null, "", link);
}

/**
 * Show views in `el`. Of the host's options, `links` keeps the view in the page's address, `tools`
 * go beside the tabs, `banner` goes below them, and `onSettled` is called after every action.
 */
export function frame(el, views, host) {
  const { send, loadPlotly, signal, links, tools, banner, onSettled } = host;
  const tabs = h("nav.ex-tabs", { role: "tablist" });
  const notice = h(".ex-notice", { role: "status", hidden: true });
  const body = h(".ex-body");
  const root = h(
    ".ex-root",
    { onkeydown: submitOnEnter },
    h("header.ex-header", tabs, tools),
    notice,
    banner,
    body,
  );
  root.addEventListener("focusin", keepKeys);
  el.append(root);

  let defaults, states, current, width;
  let working = 0;
  let following = true; // Whether the state comes from the address, and not from a click.
  let leaving = new AbortController();
  signal?.addEventListener("abort", () => leaving.abort());

  function notify(text, tone) {
    notice.hidden = !text;
    notice.dataset.tone = tone;
    fill(
      notice,
      h("span", text),
      iconButton("close", "Dismiss", () => notify()),
    );
  }

  function complain(error) {
    if (error.name === "AbortError") return;
    notify(error.message, "bad");
    notice.scrollIntoView({ block: "nearest" });
  }

  function updateLink() {
    if (!links || !current) return;
    remember(linkTo(current.name, current.state, defaults[current.name]), following);
  }

  /** A listener that shows that it is at work, and its errors, which a notebook would swallow. */
  function guard(listener) {
    return async (...args) => {
      if (!working) notify();
      root.setAttribute("aria-busy", ++working > 0);
      try {
        await listener(...args);
      } catch (error) {
        complain(error);
      }
      updateLink();
      if (working === 1 && current) await onSettled?.();
      root.setAttribute("aria-busy", --working > 0);
      following &&= working > 0;
    };
  }

  async function show(name, changes = {}) {
    leaving.abort();
    leaving = new AbortController();
    const left = leaving.signal;
    const state = Object.assign(states[name], changes);
    width = layoutFor(body.clientWidth);
    const view = {
      name,
      state,
      guard,
      notify,
      complain,
      show,
      loadPlotly,
      // A view that has been left neither asks nor hears, or it would disturb the next.
      async ask(action, args = {}) {
        left.throwIfAborted();
        updateLink();
        const request = { view: name, action, state, args, width };
        return send(request).finally(() => left.throwIfAborted());
      },
      // For what must be done even if the view has been left by then.
      tell: (action, args) => send({ view: name, action, state, args, background: true }),
      file: (reference) => send({ action: "file", args: { reference } }),
      open: (other, chosen) => show(other, { ...structuredClone(defaults[other]), ...chosen }),
      offers: (other) => other in states,
      width: () => width,
      onLeave: (listener) => left.addEventListener("abort", listener),
    };
    for (const tab of tabs.children) tab.setAttribute("aria-selected", tab.name === name);
    current = { ...view, ...views[name](view) };
    fill(body, current.element);
    if (root.getBoundingClientRect().top < 0) root.scrollIntoView();
    await current.refresh();
  }

  function follow(first) {
    following = true;
    const [name, changes] = readLink(links ? location.hash : "");
    if (!Object.hasOwn(states, name)) return show(first);
    states[name] = structuredClone(defaults[name]);
    try {
      for (const [key, text] of changes) {
        if (key in states[name]) states[name][key] = JSON.parse(text);
      }
    } catch {
      notify("This link is damaged, so part of what it chose is left out.", "bad");
    }
    return show(name);
  }

  const refresh = guard(() => current.refresh());
  guard(async () => {
    const opened = await send({ action: "open" });
    ({ defaults, states } = opened);
    root.dataset.live = true;
    const tab = (name) =>
      h("button", { role: "tab", name, onclick: guard(() => show(name)) }, name);
    fill(tabs, Object.keys(states).map(tab));
    if (links)
      addEventListener(
        "popstate",
        guard(() => follow(opened.view)),
      );
    const showing = follow(opened.view);
    let resizing;
    const relayOut = () => {
      if (!body.clientWidth || layoutFor(body.clientWidth) === width) return;
      width = layoutFor(body.clientWidth);
      refresh();
    };
    new ResizeObserver(() => {
      clearTimeout(resizing);
      resizing = setTimeout(relayOut, 200);
    }).observe(body);
    await showing;
  })();
  return { root, guard, refresh, current: () => current };
}
