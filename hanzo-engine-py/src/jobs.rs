//! Transcribing, speaking and drawing. A task's items are an empty one, then `[done, total]` for steps, then the result.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryFutureExt, stream};
use hanzo_engine::openai::{
    ApiError, AudioSpeechRequest, AudioTranscriptionRequest, ImagesRequest, MediaAccess, parse,
};
use hanzo_engine::{GeneratedImage, Model, Result};
use serde_json::{Value, json};

use crate::errors::from_request;
use crate::task::Task;

pub(crate) fn transcribe(model: Model, body: &[u8], translates: bool) -> Result<Task, ApiError> {
    let request = parse::<AudioTranscriptionRequest>(body)?.with_media_access(MediaAccess::unrestricted());
    let request = request.with_translation(translates).to_request()?;
    Ok(task_of(async move |_| {
        let heard = model.transcribe(request).await?;
        let mut fields = json!(heard);
        (fields["srt"], fields["vtt"]) = (heard.to_srt().into(), heard.to_vtt().into());
        Ok(fields)
    }))
}

pub(crate) fn speak(model: Model, body: &[u8]) -> Result<Task, ApiError> {
    let request = parse::<AudioSpeechRequest>(body)?.to_request()?;
    Ok(task_of(async move |report| {
        let speech = model.generate_speech(request.with_progress(report)).await?;
        let samples =
            BASE64_STANDARD.encode(Vec::from_iter(speech.samples.into_iter().flat_map(f32::to_le_bytes)));
        Ok(
            json!({"samples": samples, "sample_rate": speech.sample_rate, "finish_reason": speech.finish_reason.to_string()}),
        )
    }))
}

pub(crate) fn draw(model: Model, body: &[u8]) -> Result<Task, ApiError> {
    let request = parse::<ImagesRequest>(body)?.to_request()?;
    Ok(task_of(async move |report| {
        let fields = |image: GeneratedImage| {
            Ok(json!({"png": BASE64_STANDARD.encode(image.to_png()?), "seed": image.seed}))
        };
        let images = model.generate_image(request.with_progress(report)).await?;
        Ok(json!({"images": images.into_iter().map(fields).collect::<Result<Value>>()?}))
    }))
}

type Report = Box<dyn Fn(usize, usize) + Send + Sync>;

fn task_of<Job: Future<Output = Result<Value>> + Send + 'static>(job: impl FnOnce(Report) -> Job) -> Task {
    let (sender, steps) = flume::unbounded();
    let job = job(Box::new(move |done, total| drop(sender.send(Ok(json!([done, total]).to_string())))));
    let result = stream::once(job.map_ok(|result| result.to_string()).map_err(from_request));
    let steps_first = |(): &mut ()| stream::PollNext::Left;
    let items = stream::select_with_strategy(steps.into_stream(), result, steps_first);
    Task::new(stream::iter([Ok(String::new())]).chain(items))
}
