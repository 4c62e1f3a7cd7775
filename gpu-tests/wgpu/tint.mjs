// Compiles WGSL with Tint, as Chrome would, within WebGPU's default limits. It needs no GPU.
//
//   node tint.mjs FOLDER < MODULES.json
//
// FOLDER has npm's `webgpu` installed, and the input is a list of [name, source] pairs.
import { createRequire } from "node:module";
import { resolve } from "node:path";
import { json } from "node:stream/consumers";

const dawn = await import(createRequire(`${resolve(process.argv[2])}/`).resolve("webgpu"));
Object.assign(globalThis, dawn.globals);
const gpu = dawn.create(["backend=null", "enable-dawn-features=allow_unsafe_apis"]);
const adapter = await gpu.requestAdapter();
const device = await adapter.requestDevice({ requiredFeatures: ["shader-f16", "subgroups"] });

let rejected = 0;
for (const [name, code] of await json(process.stdin)) {
  device.pushErrorScope("validation");
  const module = device.createShaderModule({ code });
  device.createComputePipeline({ layout: "auto", compute: { module } });
  const error = await device.popErrorScope();
  if (error) {
    console.error(`${name}: ${error.message}`);
    rejected += 1;
  }
}
// Dawn's threads would keep the process alive.
process.exit(rejected === 0 ? 0 : 1);
