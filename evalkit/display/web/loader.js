// anywidget loads one module. This one links the others, which arrive as text, so that they can
// import each other by file name with no build step.

function link(name, sources, urls = new Map()) {
  if (!urls.has(name)) {
    const source = sources[name].replace(
      /from "\.\/(.+?)"/g,
      (_, imported) => `from "${link(imported, sources, urls)}"`,
    );
    urls.set(name, URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
  }
  return urls.get(name);
}

export default {
  async render({ model, el, signal }) {
    const { mount } = await import(link("app.js", model.get("_modules")));
    mount(model, el, signal);
  },
};
