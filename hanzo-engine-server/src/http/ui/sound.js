// Recordings: made with the microphone or chosen as files, and attached to a message.

import { element } from "./dom.js";
import { dataUrl } from "./images.js";

/** The server fetches no more than 32 MiB for one recording, and each message sends all of its chat's again. */
const MAX_BYTES = 24 << 20;

/** Browsers call a WebM or an MP4 file a video even if it has only sound. */
export const isSoundFile = (file) => /^(audio|video)\//.test(file.type) || /\.(opus|flac|m4a)$/i.test(file.name);

export const isRecording = (url) => url.startsWith("data:audio/");

/** Resolves to a `data:` URI of the file. */
export function readRecording(file) {
  if (file.size > MAX_BYTES) throw new Error(`“${file.name}” is over ${MAX_BYTES >> 20} MiB.`);
  const subtype = file.type.match(/\/([\w-]+)/)?.[1] ?? "ogg";
  return dataUrl(new File([file], file.name, { type: `audio/${subtype}` }));
}

export const player = (src) => element("audio", { src, controls: true, preload: "metadata", ariaLabel: "A recording" });

/** Starts to record. Resolves to a function that ends the recording, and resolves to its file. */
export async function startRecording() {
  if (!navigator.mediaDevices) throw new Error("A browser records only on localhost, or over HTTPS.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true }).catch(() => {
    throw new Error("There is no microphone, or the browser was not allowed to use it.");
  });
  const recorder = new MediaRecorder(microphone);
  const parts = [];
  recorder.ondataavailable = ({ data }) => parts.push(data);
  // It also stops by itself, if the microphone is unplugged.
  const stopped = new Promise((resolve) => (recorder.onstop = resolve));
  recorder.start();
  return async () => {
    recorder.stop();
    await stopped;
    for (const track of microphone.getTracks()) track.stop();
    return new File(parts, "recording", { type: parts[0]?.type });
  };
}
