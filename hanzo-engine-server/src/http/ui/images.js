// Images that are attached to a message.

import { element } from "./dom.js";

/** Larger files are scaled down and made JPEG, since each message sends all of its chat's images again. */
const MAX_UNSCALED_BYTES = 400_000;
const MAX_EDGE_PX = 2048;
const SERVER_FORMATS = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];

export function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`“${file.name}” cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** Resolves to a `data:` URI of the file, or of a smaller JPEG of it. */
export async function readImage(file) {
  const bitmap = await createImageBitmap(file).catch(() => null);
  // Few browsers can show TIFF, but the server reads it.
  if (!bitmap && file.type !== "image/tiff") throw new Error(`“${file.name}” is not an image that can be read.`);
  if (!bitmap || (file.size <= MAX_UNSCALED_BYTES && SERVER_FORMATS.includes(file.type))) return dataUrl(file);
  const scale = Math.min(1, MAX_EDGE_PX / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.85);
}

export const thumbnail = (src) => element("img", { src, alt: "An attached image" });
