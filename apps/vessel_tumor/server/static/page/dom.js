// Building the page. Text only ever becomes text nodes, so no name can be taken for markup.

export const part = (id) => document.getElementById(id);

export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// The first cell of each row names it.
export function table(caption, headings, rows) {
  const line = ([name, ...cells]) =>
    make("tr", {}, make("th", { scope: "row" }, name), ...cells.map((cell) => make("td", {}, cell)));
  const head = make("tr", {}, ...headings.map((heading) => make("th", { scope: "col" }, heading)));
  return make(
    "table",
    {},
    make("caption", {}, caption),
    ...(headings.length ? [make("thead", {}, head)] : []),
    make("tbody", {}, ...rows.map(line)),
  );
}

export const bullets = (texts) => make("ul", { className: "bullets" }, ...texts.map((text) => make("li", {}, text)));

export function legendItem(name, colour) {
  const swatch = make("span", { ariaHidden: "true" }, "■ ");
  swatch.style.color = colour;
  return make("li", {}, swatch, name);
}

export function say(text) {
  part("status").textContent = text;
  part("fault").textContent = "";
}

export function complain(error) {
  say("");
  part("fault").textContent = error.message;
}

// An event's handler, whose failure the user is told of.
export const handler =
  (work) =>
  async (event) => {
    if (event?.type === "submit") event.preventDefault();
    try {
      await work(event);
    } catch (error) {
      if (error.name !== "AbortError") complain(error);
    }
  };
