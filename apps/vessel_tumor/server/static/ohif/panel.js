// The panel beside OHIF. It holds no logic, and whatever the server or the archive wrote enters it as text.

const LAYOUT = `
  <link rel="stylesheet" href="/ohif/panel.css">
  <section>
    <h2>Cases <small id="vt-progress"></small></h2>
    <div class="vt-row"><input id="vt-name" aria-label="Your name" placeholder="Your name" maxlength="200" readonly></div>
    <div class="vt-row">
      <select id="vt-wanted" aria-label="Task of the next case"><option value="any">any task</option></select>
      <select id="vt-strategy" aria-label="Strategy"></select>
    </div>
    <fieldset class="vt-row">
      <button id="vt-next">Next case</button>
      <button id="vt-skip">Skip</button>
    </fieldset>
    <small id="vt-reason"></small>
    <p id="vt-reserved" class="vt-warning"></p>
  </section>
  <section id="vt-study" hidden>
    <h2>Series <small id="vt-open"></small></h2>
    <div id="vt-elsewhere" hidden>
      <p id="vt-caution" class="vt-warning"></p>
      <fieldset><button id="vt-move">Label this series</button></fieldset>
    </div>
    <div id="vt-series"></div>
    <div id="vt-switching" class="vt-row">
      <button id="vt-beside">Side by side</button>
      <small>Key S: next one</small>
    </div>
    <details id="vt-choose">
      <summary>Choose series</summary>
      <div id="vt-choices"></div>
      <small>New draft uses your choice, and the server remembers it.</small>
    </details>
  </section>
  <section id="vt-case" hidden>
    <h2>Label <small id="vt-title"></small></h2>
    <fieldset>
      <div class="vt-row">
        <button id="vt-draft">New draft</button>
        <button id="vt-empty">Start empty</button>
        <button id="vt-reopen" title="Show the case as it is saved now">Reopen</button>
      </div>
      <div class="vt-row">
        <span>Click to</span>
        <button id="vt-add" title="Click a missed part to add it to the active segment">Add</button>
        <button id="vt-remove" title="Click a false part to remove it">Remove</button>
        <button id="vt-undo" title="Undo (Ctrl+Z)" aria-label="Undo" disabled>↶</button>
        <button id="vt-redo" title="Redo (Ctrl+Shift+Z)" aria-label="Redo" disabled>↷</button>
      </div>
      <div class="vt-row">
        <button id="vt-suggest">Suggest slices</button>
        <label><input id="vt-tick" type="checkbox" disabled> <span id="vt-ticking">Slice checked</span></label>
      </div>
      <div id="vt-slices"></div>
      <div class="vt-row">
        <button id="vt-save" class="main">Save label</button>
        <button id="vt-whole" hidden>Save whole volume</button>
      </div>
    </fieldset>
    <p id="vt-unsaved" class="vt-warning" hidden>Unsaved changes</p>
    <p id="vt-unkept" class="vt-warning" hidden>This browser keeps no copy of them, so a reload would lose them.</p>
    <p id="vt-unticked" class="vt-warning"></p>
  </section>
  <div id="vt-message" role="status"></div>
  <ul id="vt-facts"></ul>
  <section>
    <h2>Training</h2>
    <div class="vt-row">
      <select id="vt-model" aria-label="Model to train"></select>
      <label><input id="vt-minutes" type="number" value="10" min="0" step="any"> minutes</label>
    </div>
    <div class="vt-row">
      <button id="vt-train">Train</button>
      <button id="vt-stop" disabled>Stop</button>
    </div>
    <div id="vt-training" role="status"></div>
  </section>
  <footer>Research software, not a medical device.</footer>`;

export const panel = element("aside", { id: "vt-panel", innerHTML: LAYOUT });
export const part = (name) => panel.querySelector(`#vt-${name}`);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const options = (names) => names.map((name) => new Option(name));

export function say(text, kind = "") {
  Object.assign(part("message"), { textContent: text, className: kind });
}

export function showFacts(lines) {
  part("facts").replaceChildren(...lines.map((line) => element("li", {}, line)));
}

let turn = Promise.resolve();
let waiting = 0;

function markBusy(change) {
  waiting += change;
  panel.ariaBusy = String(waiting > 0);
  for (const controls of panel.querySelectorAll("fieldset")) controls.disabled = waiting > 0;
}

/** Runs one action at a time, and shows why it failed. */
export function attempt(action, failure = "") {
  markBusy(1);
  turn = turn
    .then(action)
    .catch((error) => say(`${failure} ${error.message}`.trim(), "fault"))
    .finally(() => markBusy(-1));
}
