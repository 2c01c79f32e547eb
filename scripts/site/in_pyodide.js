/** Runs bundle.py under Pyodide, for build_site.py: node in_pyodide.js PACKAGES SITE */

import { fileURLToPath } from "node:url";
import { loadPyodide } from "pyodide";
import { DEFAULTS } from "../../src/meshplan/web/static/shell/defaults.js";

const [packages, site] = process.argv.slice(2);
const pyodide = await loadPyodide({ env: { PAGE_DEFAULTS: JSON.stringify(DEFAULTS) } });
pyodide.mountNodeFS("/packages", packages);
pyodide.mountNodeFS("/site", site);
pyodide.mountNodeFS("/scripts", fileURLToPath(new URL(".", import.meta.url)));
pyodide.runPython("import runpy; runpy.run_path('/scripts/bundle.py', run_name='__main__')");
