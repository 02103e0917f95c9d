//! `/docs`: Swagger UI, over an OpenAPI file that is generated from the handlers' own types.

use std::sync::Arc;

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router};
use hanzo_engine::{anthropic, openai};
use schemars::JsonSchema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde_json::{Value, json};
use utoipa_swagger_ui::Config;

use super::{AppState, HttpError, adapters, messages, models, text};
use crate::model_settings::ModelSettings;

/// Links are relative, so that the router can be nested.
pub(super) fn routes() -> Router<Arc<AppState>> {
    Router::new()
        .route("/openapi.json", get(async || Json(specification())))
        .route("/docs", get(async || Redirect::temporary("docs/")))
        .route("/docs/", get(async || asset("index.html")))
        .route("/docs/{file}", get(async |Path(file): Path<String>| asset(&file)))
}

fn asset(file: &str) -> Response {
    // By default the page sends the file's address to a validator on the internet.
    let config = Config::from("../openapi.json").validator_url("none").use_base_layout();
    match utoipa_swagger_ui::serve(file, Arc::new(config)) {
        Ok(Some(file)) => ([(header::CONTENT_TYPE, file.content_type)], file.bytes).into_response(),
        _ => HttpError::new(StatusCode::NOT_FOUND, "there is no such file").into_response(),
    }
}

/// For a response whose shape its API's makers document.
type Object = serde_json::Map<String, Value>;

struct Operations(SchemaGenerator);

impl Operations {
    fn json<T: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.0.subschema_for::<T>()}})
    }

    fn get<Answer: JsonSchema>(&mut self, summary: &str) -> Value {
        let responses = json!({
            "200": {"description": "Success", "content": self.json::<Answer>()},
            "default": {"description": "An error", "content": self.json::<openai::ApiError>()},
        });
        json!({"get": {"summary": summary, "responses": responses}})
    }

    fn post<Request: JsonSchema, Answer: JsonSchema>(&mut self, summary: &str, example: Value) -> Value {
        let mut operation = self.get::<Answer>(summary)["get"].take();
        operation["requestBody"] = json!({"required": true, "content": self.json::<Request>()});
        operation["requestBody"]["content"]["application/json"]["example"] = example;
        json!({"post": operation})
    }

    fn transcription(&mut self, summary: &str) -> Value {
        let example = json!({"file": "data:audio/mpeg;base64,..."});
        let mut path = self.post::<openai::AudioTranscriptionRequest, Object>(summary, example);
        let content = &mut path["post"]["requestBody"]["content"];
        content["multipart/form-data"] = json!({"schema": content["application/json"]["schema"]});
        path
    }

    fn streamed<Chunk: JsonSchema>(&mut self, mut path: Value) -> Value {
        path["post"]["responses"]["200"]["content"]["text/event-stream"] =
            json!({"schema": self.0.subschema_for::<Chunk>()});
        path
    }
}

fn with_parameter(name: &str, mut path: Value) -> Value {
    path["parameters"] =
        json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
    path
}

fn specification() -> Value {
    let settings = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut api = Operations(settings.into_generator());
    let hello =
        json!({"model": "default", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64});
    let chat = api.post::<openai::ChatRequest, openai::ChatResponse>("Answer a chat", hello.clone());
    let story = json!({"prompt": "Once upon a time", "max_tokens": 64});
    let completion = api.post::<openai::TextRequest, openai::TextResponse>("Continue a raw prompt", story);
    let response = api.post::<openai::ResponsesRequest, Object>(
        "Answer as OpenAI's Responses API",
        json!({"input": "Hello!"}),
    );
    let message =
        api.post::<anthropic::MessagesRequest, Object>("Answer as Anthropic's Messages API", hello.clone());
    let mut stored = with_parameter("id", api.get::<Object>("Get a stored response"));
    stored["delete"] = api.get::<Object>("Delete a stored response")["get"].take();
    let describe = with_parameter("model", api.get::<models::ModelEntry>("Describe a model"));
    let small = json!({"model_id": "HuggingFaceTB/SmolLM2-135M-Instruct", "name": "small"});
    let mut speech =
        api.post::<openai::AudioSpeechRequest, Object>("Speak a text", json!({"input": "Hello!"}));
    speech["post"]["responses"]["200"]["content"] = json!({"audio/wav": {}, "audio/pcm": {}});
    let harbour = json!({"prompt": "A harbour at dawn", "size": "512x512"});
    let images = api.post::<openai::ImagesRequest, openai::ImagesResponse>("Make images", harbour);
    let image = json!({"get": {"summary": "Get an image that was made", "responses": {"200": {"description": "A PNG file"}}}});
    let paths = json!({
        "/v1/chat/completions": api.streamed::<openai::ChatChunk>(chat),
        "/v1/completions": api.streamed::<openai::TextResponse>(completion),
        "/v1/responses": api.streamed::<Object>(response),
        "/v1/responses/{id}": stored,
        "/v1/messages": api.streamed::<Object>(message),
        "/v1/messages/count_tokens": api.post::<anthropic::MessagesRequest, messages::TokenCount>("Count a prompt's tokens", hello.clone()),
        "/v1/embeddings": api.post::<openai::EmbeddingsRequest, openai::EmbeddingsResponse>("Turn texts into vectors", json!({"input": ["quiet harbour"]})),
        "/v1/rerank": api.post::<openai::RerankRequest, openai::RerankResponse>("Put documents in order of relevance", json!({"query": "What makes tides?", "documents": ["Salt.", "The moon."]})),
        "/v1/classify": api.post::<openai::ClassifyRequest, openai::ClassifyResponse>("Score texts against a classifier's labels", json!({"input": ["What a lovely day"]})),
        "/v1/audio/transcriptions": api.transcription("Write down a recording"),
        "/v1/audio/translations": api.transcription("Write down a recording in English"),
        "/v1/audio/speech": speech,
        "/v1/images/generations": api.streamed::<Object>(images),
        "/v1/images/files/{name}": with_parameter("name", image),
        "/v1/models": api.get::<models::ModelList>("List the loaded models"),
        "/v1/models/{model}": describe,
        "/v1/models/load": api.post::<ModelSettings, models::ModelEntry>("Load a model", small),
        "/v1/models/unload": api.post::<models::UnloadRequest, models::Unloaded>("Unload a model once its requests have ended", json!({"model": "small"})),
        "/v1/load_lora_adapter": api.post::<adapters::LoadAdapter, models::ModelEntry>("Load an adapter", json!({"lora_name": "sql", "lora_path": "adapters/sql"})),
        "/v1/unload_lora_adapter": api.post::<adapters::UnloadAdapter, models::Unloaded>("Unload an adapter", json!({"lora_name": "sql"})),
        "/tokenize": api.post::<text::TokenizeRequest, text::Tokens>("Turn text into token ids", json!({"content": "Hello!"})),
        "/detokenize": api.post::<text::DetokenizeRequest, text::Text>("Turn token ids into text", json!({"tokens": [100, 101]})),
        "/apply-template": api.post::<openai::ChatRequest, text::RenderedPrompt>("Show the prompt that a chat makes", hello),
        "/health": api.get::<models::Health>("200 once a model is loaded"),
        "/metrics": {"get": {"summary": "Metrics for Prometheus", "responses": {"200": {"description": "OpenMetrics text"}}}},
    });
    json!({
        "openapi": "3.1.0",
        "info": {"title": "hanzo-engine", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": "."}],
        "security": [{}, {"key": []}],
        "paths": paths,
        "components": {"schemas": api.0.take_definitions(true), "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    })
}
