/** Runs web/routes.py under Pyodide. scripts/build_site.py makes the folder that it loads. */

const FOLDER = new URL("../../python/", import.meta.url).href;
const LOOK_EVERY_MS = 40;
const MEGABYTE = 1e6;

/** Count what every download brings, Pyodide's own too. @param {number} total In bytes. */
function reportDownloads(total) {
  const plainFetch = fetch;
  let [loaded, told] = [0, -1];
  const count = (/** @type {Uint8Array} */ chunk) => {
    loaded += chunk.length;
    if (told === (told = Math.floor(loaded / MEGABYTE))) return;
    const message = `Loading Python: ${told} of ${Math.ceil(total / MEGABYTE)} MB`;
    postMessage({ message, progress: (0.7 * loaded) / total });
  };
  self.fetch = async (address) => {
    // Pyodide waits for ever on some failed downloads, so the page is told from here.
    const response = await plainFetch(address).catch(crash);
    if (!response?.ok || !response.body) throw crash(new Error(`${address} did not load`));
    const counter = new TransformStream({ transform: (chunk, out) => (count(chunk), out.enqueue(chunk)) });
    response.body.pipeTo(counter.writable).catch(crash);
    // Not every host knows this type, and browsers insist on it.
    const type = String(address).endsWith(".wasm") ? "application/wasm" : "application/octet-stream";
    return new Response(counter.readable, { headers: { "Content-Type": type } });
  };
}

/** @param {any} error @returns {undefined} */
function crash(error) {
  postMessage({ crash: String(error?.message).trim().split("\n").at(-1) });
}

/** Whether the page has revoked a question's ticket, looked up now and then. @param {string} ticket */
function cancellation(ticket) {
  let looked = performance.now();
  return () => {
    if (performance.now() - looked < LOOK_EVERY_MS) return false;
    const request = new XMLHttpRequest();
    request.open("GET", ticket, false);
    try {
      request.send();
    } catch {
      return true;
    }
    looked = performance.now();
    return false;
  };
}

async function start() {
  const [{ bytes }, { loadPyodide }, { default: createPyodideModule }] = await Promise.all([
    fetch(`${FOLDER}sizes.json`).then((response) => response.json()),
    import(`${FOLDER}pyodide.js`),
    import(`${FOLDER}pyodide.asm.js`),
  ]);
  reportDownloads(bytes);
  const [pyodide, packages] = await Promise.all([
    loadPyodide({ indexURL: FOLDER, createPyodideModule }),
    fetch(`${FOLDER}packages.zip`).then((response) => response.arrayBuffer()),
  ]);
  postMessage({ message: "Starting Python", progress: 0.8 });
  pyodide.unpackArchive(packages, "zip", { extractDir: "/packages" });
  pyodide.runPython("import sys; sys.path.insert(0, '/packages')");
  const { respond } = pyodide.pyimport("meshplan.web.routes");
  onmessage = ({ data: { route, body, ticket } }) => {
    try {
      postMessage({ answer: respond(route, body, cancellation(ticket)) });
    } catch (/** @type {any} */ error) {
      if (error.type !== "Cancelled") console.error(error);
      if (error instanceof pyodide.ffi.PythonError) postMessage({ answer: null });
      else crash(error);
    }
  };
  postMessage({ live: true });
}

start().catch(crash);
