//! Transcription, speech and image generation, as tasks that report their progress.
//!
//! A task's first item is empty, and says that the request was accepted. Then comes `[done, total]` for each step, and
//! last the result as a JSON object.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryFutureExt, stream};
use hanzo_engine::openai::{
    ApiError, AudioSpeechRequest, AudioTranscriptionRequest, ImagesRequest, MediaAccess, parse,
};
use hanzo_engine::{Model, Result};
use serde_json::{Value, json};

use crate::errors::from_request;
use crate::task::Task;

pub(crate) fn transcribe(model: Model, body: &[u8], translate: bool) -> Result<Task, ApiError> {
    let request = parse::<AudioTranscriptionRequest>(body)?.with_media_access(MediaAccess::unrestricted());
    let request = request.with_translation(translate).to_request()?;
    Ok(task_with_progress(async move |_| {
        let transcription = model.transcribe(request).await?;
        let mut fields = json!(transcription);
        fields["srt"] = transcription.to_srt().into();
        fields["vtt"] = transcription.to_vtt().into();
        Ok(fields)
    }))
}

pub(crate) fn generate_speech(model: Model, body: &[u8]) -> Result<Task, ApiError> {
    let request = parse::<AudioSpeechRequest>(body)?.to_request()?;
    Ok(task_with_progress(async move |on_progress| {
        let speech = model.generate_speech(request.with_progress(on_progress)).await?;
        let bytes: Vec<u8> = speech.samples.into_iter().flat_map(f32::to_le_bytes).collect();
        Ok(json!({
            "samples": BASE64_STANDARD.encode(bytes),
            "sample_rate": speech.sample_rate,
            "finish_reason": speech.finish_reason.to_string(),
        }))
    }))
}

pub(crate) fn generate_images(model: Model, body: &[u8]) -> Result<Task, ApiError> {
    let request = parse::<ImagesRequest>(body)?.to_request()?;
    Ok(task_with_progress(async move |on_progress| {
        let mut images = Vec::new();
        for image in model.generate_image(request.with_progress(on_progress)).await? {
            images.push(json!({"png": BASE64_STANDARD.encode(image.to_png()?), "seed": image.seed}));
        }
        Ok(json!({"images": images}))
    }))
}

type ProgressCallback = Box<dyn Fn(usize, usize) + Send + Sync>;

fn task_with_progress<Job: Future<Output = Result<Value>> + Send + 'static>(
    job: impl FnOnce(ProgressCallback) -> Job,
) -> Task {
    let (sender, steps) = flume::unbounded();
    let job = job(Box::new(move |done, total| {
        // Sending fails only if the task has been closed.
        let _ = sender.send(Ok(json!([done, total]).to_string()));
    }));
    let result = stream::once(job.map_ok(|result| result.to_string()).map_err(from_request));
    // Steps are polled first, so that none comes after the result.
    let steps_first = |(): &mut ()| stream::PollNext::Left;
    let items = stream::select_with_strategy(steps.into_stream(), result, steps_first);
    Task::new(stream::iter([Ok(String::new())]).chain(items))
}
