// The explorer in a notebook: requests go to the kernel, which is also sent a picture to save.

import { explorer } from "./explorer.js";

const PICTURE_DELAY_MS = 500;
const PICTURE_HEIGHT = 1500;

/** A function that sends one request and resolves to its result. */
function connect(model) {
  const waiting = new Map();
  // One explorer may be shown in several outputs, and each of them sees every reply.
  const prefix = Math.random().toString(36).slice(2);
  let sent = 0;

  model.on("msg:custom", (reply, buffers) => {
    const request = waiting.get(reply.id);
    if (!request) return;
    waiting.delete(reply.id);
    if (reply.error) request.reject(new Error(reply.error));
    else request.resolve(buffers?.[0] ?? reply.result);
  });

  return (message) =>
    new Promise((resolve, reject) => {
      const id = `${prefix}-${sent++}`;
      waiting.set(id, { resolve, reject });
      model.send({ id, ...structuredClone(message) });
    });
}

/** A copy of an element in which what was typed, ticked and scrolled to is part of the markup. */
function frozen(root) {
  const copy = root.cloneNode(true);
  const originals = root.querySelectorAll("*");
  copy.querySelectorAll("*").forEach((element, place) => {
    const { value, checked, selected, scrollLeft, scrollTop } = originals[place];
    if (element.tagName === "INPUT") element.setAttribute("value", value);
    if (checked) element.setAttribute("checked", "");
    if (selected) element.setAttribute("selected", "");
    if (scrollLeft || scrollTop) {
      element.firstElementChild?.style.setProperty(
        "margin",
        `${-scrollTop}px 0 0 ${-scrollLeft}px`,
      );
    }
  });
  const { color, backgroundColor, font, colorScheme } = getComputedStyle(root);
  copy.style.cssText = `--ex-ink: ${color}; --ex-paper: ${backgroundColor}; font: ${font};
    color-scheme: ${colorScheme}; border-radius: 0`;
  copy.removeAttribute("aria-busy");
  return copy;
}

/** An element as a PNG, in base64. A browser draws HTML on a canvas only from inside an SVG. */
async function picture(root, css) {
  const [width, height] = [root.offsetWidth, Math.min(root.offsetHeight, PICTURE_HEIGHT)];
  const copy = frozen(root);
  copy.append(Object.assign(document.createElement("style"), { textContent: css }));
  // XML has no way to write control codes.
  const markup = new XMLSerializer().serializeToString(copy).replace(/[^\P{Cc}\s]|[\v\f]/gu, " ");
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}">
    <foreignObject width="100%" height="100%">${markup}</foreignObject></svg>`;
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(svg.toWellFormed())}`;
  await image.decode();
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").drawImage(image, 0, 0);
  return canvas.toDataURL("image/png").split(",")[1];
}

export function render({ model, el, signal }) {
  const send = connect(model);
  const hiding = el.appendChild(document.createElement("style"));
  let timer;

  async function keepPicture(root) {
    if (signal?.aborted || !root.offsetWidth) return;
    // Where the browser will not draw it, the verdict and the figures are saved without it.
    const png = await picture(root, model.get("_css")).catch(() => null);
    await send({ action: "picture", png });
  }

  explorer(el, {
    signal,
    waiting: "Waiting for the kernel…",
    async send(request) {
      const result = await send(request);
      hiding.textContent = `.ek-picture-${model.get("_token")} { display: none }`;
      return result;
    },
    async loadPlotly() {
      const source = new Blob([await send({ action: "plotly" })], { type: "text/javascript" });
      await import(URL.createObjectURL(source));
    },
    onSettled(root) {
      clearTimeout(timer);
      timer = setTimeout(keepPicture, PICTURE_DELAY_MS, root);
    },
  });
}
