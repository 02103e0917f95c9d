//! `/docs`: Swagger UI, over an OpenAPI file that is generated from the handlers' own types.

use std::sync::Arc;

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::get;
use axum::{Json, Router};
use hanzo_engine::{anthropic, llama_cpp, ollama, openai};
use schemars::JsonSchema;
use schemars::generate::{SchemaGenerator, SchemaSettings};
use serde_json::{Value, json};
use utoipa_swagger_ui::Config;

use super::{AppState, HttpError, adapters, messages, models, tokenize};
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

/// Any JSON object. It stands for a response whose shape is documented by the makers of its API.
type Object = serde_json::Map<String, Value>;

/// Builds the `paths` of the OpenAPI file, and collects the schemas that they refer to.
///
/// Each method adds an operation and returns it, for the caller to add to.
struct Paths {
    paths: Value,
    schemas: SchemaGenerator,
}

impl Paths {
    fn new() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { paths: json!({}), schemas: settings.into_generator() }
    }

    fn json_content<T: JsonSchema>(&mut self) -> Value {
        json!({"application/json": {"schema": self.schemas.subschema_for::<T>()}})
    }

    /// Adds an operation. A `{name}` at the end of the path is declared as a parameter.
    fn add(&mut self, method: &str, path: &str, summary: &str, responses: Value) -> &mut Value {
        let item = &mut self.paths[path];
        if let Some((_, parameter)) = path.split_once('{') {
            let name = parameter.trim_end_matches('}');
            item["parameters"] =
                json!([{"name": name, "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
        item[method] = json!({"summary": summary, "responses": responses});
        &mut item[method]
    }

    /// Adds an operation that returns JSON.
    fn add_json<Response: JsonSchema>(&mut self, method: &str, path: &str, summary: &str) -> &mut Value {
        let responses = json!({
            "200": {"description": "Success", "content": self.json_content::<Response>()},
            "default": {"description": "An error", "content": self.json_content::<openai::ApiError>()},
        });
        self.add(method, path, summary, responses)
    }

    fn post<Request: JsonSchema, Response: JsonSchema>(
        &mut self,
        path: &str,
        summary: &str,
        example: Value,
    ) -> &mut Value {
        let mut content = self.json_content::<Request>();
        content["application/json"]["example"] = example;
        let operation = self.add_json::<Response>("post", path, summary);
        operation["requestBody"] = json!({"required": true, "content": content});
        operation
    }

    /// Adds a `POST` that can also answer with server-sent events of the type `Chunk`.
    fn post_streaming<Request: JsonSchema, Response: JsonSchema, Chunk: JsonSchema>(
        &mut self,
        path: &str,
        summary: &str,
        example: Value,
    ) {
        let chunk = self.schemas.subschema_for::<Chunk>();
        let operation = self.post::<Request, Response>(path, summary, example);
        operation["responses"]["200"]["content"]["text/event-stream"] = json!({"schema": chunk});
    }
}

fn example_chat() -> Value {
    json!({"model": "default", "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64})
}

fn add_generation_routes(api: &mut Paths) {
    api.post_streaming::<openai::ChatRequest, openai::ChatResponse, openai::ChatChunk>(
        "/v1/chat/completions",
        "Answer a chat",
        example_chat(),
    );
    api.post_streaming::<openai::TextRequest, openai::TextResponse, openai::TextResponse>(
        "/v1/completions",
        "Continue a raw prompt",
        json!({"prompt": "Once upon a time", "max_tokens": 64}),
    );
    api.post::<openai::LabelsRequest, openai::LabelsResponse>(
        "/v1/chat/labels",
        "Give the probability of each label as a chat's answer",
        json!({"messages": [{"role": "user", "content": "Is the sea salty? Say Yes or No."}], "labels": ["Yes", "No"]}),
    );
    api.post_streaming::<llama_cpp::InfillRequest, Object, Object>(
        "/infill",
        "Fill in the middle of a text, as llama.cpp's server does",
        json!({"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 64}),
    );
    api.post_streaming::<openai::ResponsesRequest, Object, Object>(
        "/v1/responses",
        "Answer as OpenAI's Responses API",
        json!({"input": "Hello!"}),
    );
    api.add_json::<Object>("get", "/v1/responses/{id}", "Get a stored response");
    api.add_json::<Object>("delete", "/v1/responses/{id}", "Delete a stored response");
    api.post_streaming::<anthropic::MessagesRequest, Object, Object>(
        "/v1/messages",
        "Answer as Anthropic's Messages API",
        example_chat(),
    );
    api.post::<anthropic::MessagesRequest, messages::TokenCount>(
        "/v1/messages/count_tokens",
        "Count a prompt's tokens",
        example_chat(),
    );
}

fn add_pooling_routes(api: &mut Paths) {
    api.post::<openai::EmbeddingsRequest, openai::EmbeddingsResponse>(
        "/v1/embeddings",
        "Turn texts into vectors",
        json!({"input": ["quiet harbour"]}),
    );
    api.post::<openai::RerankRequest, openai::RerankResponse>(
        "/v1/rerank",
        "Put documents in order of relevance",
        json!({"query": "What makes tides?", "documents": ["Salt.", "The moon."]}),
    );
    api.post::<openai::ClassifyRequest, openai::ClassifyResponse>(
        "/v1/classify",
        "Score texts against a classifier's labels",
        json!({"input": ["What a lovely day"]}),
    );
}

fn add_media_routes(api: &mut Paths) {
    for (path, summary) in [
        ("/v1/audio/transcriptions", "Transcribe a recording"),
        ("/v1/audio/translations", "Translate a recording into English text"),
    ] {
        let example = json!({"file": "data:audio/mpeg;base64,..."});
        let operation = api.post::<openai::AudioTranscriptionRequest, Object>(path, summary, example);
        let content = &mut operation["requestBody"]["content"];
        content["multipart/form-data"] = json!({"schema": content["application/json"]["schema"]});
    }
    let speech = api.post::<openai::AudioSpeechRequest, Object>(
        "/v1/audio/speech",
        "Speak a text",
        json!({"input": "Hello!"}),
    );
    speech["responses"]["200"]["content"] = json!({"audio/wav": {}, "audio/pcm": {}});
    api.post_streaming::<openai::ImagesRequest, openai::ImagesResponse, Object>(
        "/v1/images/generations",
        "Generate images",
        json!({"prompt": "A harbour at dawn", "size": "512x512"}),
    );
    api.add(
        "get",
        "/v1/images/files/{name}",
        "Get a generated image",
        json!({"200": {"description": "A PNG file"}}),
    );
}

fn add_model_routes(api: &mut Paths) {
    api.add_json::<models::ModelList>("get", "/v1/models", "List the models");
    api.add_json::<models::ModelEntry>("get", "/v1/models/{model}", "Describe a model");
    api.post::<ModelSettings, models::ModelEntry>(
        "/v1/models/load",
        "Load a model",
        json!({"model_id": "HuggingFaceTB/SmolLM2-135M-Instruct", "name": "small"}),
    );
    api.post::<models::UnloadRequest, models::Unloaded>(
        "/v1/models/unload",
        "Unload a model once its requests have ended",
        json!({"model": "small"}),
    );
    api.post::<adapters::LoadAdapter, models::ModelEntry>(
        "/v1/load_lora_adapter",
        "Load an adapter",
        json!({"lora_name": "sql", "lora_path": "adapters/sql"}),
    );
    api.post::<adapters::UnloadAdapter, models::Unloaded>(
        "/v1/unload_lora_adapter",
        "Unload an adapter",
        json!({"lora_name": "sql"}),
    );
}

fn add_ollama_routes(api: &mut Paths) {
    let chat =
        json!({"model": "default", "messages": [{"role": "user", "content": "Hello!"}], "stream": false});
    api.post::<ollama::GenerationRequest, Object>("/api/chat", "Answer a chat, as Ollama does", chat);
    let prompt = json!({"model": "default", "prompt": "Hello!", "stream": false});
    api.post::<ollama::GenerationRequest, Object>("/api/generate", "Answer a prompt, as Ollama does", prompt);
    let input = json!({"model": "default", "input": ["quiet harbour"]});
    api.post::<ollama::EmbedRequest, ollama::EmbedResponse>(
        "/api/embed",
        "Embed texts, as Ollama does",
        input,
    );
    let text = json!({"model": "default", "prompt": "quiet harbour"});
    api.post::<ollama::EmbedRequest, Object>("/api/embeddings", "Embed one text, as older Ollamas do", text);
    api.add_json::<Object>("get", "/api/tags", "List the models that can be used");
    api.post::<ollama::ModelRequest, Object>(
        "/api/show",
        "Show a model's details",
        json!({"model": "default"}),
    );
    api.add_json::<Object>("get", "/api/ps", "List the models that are in memory");
    let hub_id = json!({"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "stream": false});
    api.post::<ollama::ModelRequest, Object>("/api/pull", "Download a model from the Hub", hub_id);
    api.add_json::<Object>("get", "/api/version", "The release of Ollama whose API this follows");
}

fn add_utility_routes(api: &mut Paths) {
    api.post::<tokenize::TokenizeRequest, tokenize::Tokens>(
        "/tokenize",
        "Turn text into token ids",
        json!({"content": "Hello!"}),
    );
    api.post::<tokenize::DetokenizeRequest, tokenize::Text>(
        "/detokenize",
        "Turn token ids into text",
        json!({"tokens": [100, 101]}),
    );
    api.post::<openai::ChatRequest, tokenize::RenderedPrompt>(
        "/apply-template",
        "Show the prompt that a chat makes",
        example_chat(),
    );
    api.add_json::<models::Health>("get", "/health", "200 once the server can answer");
    api.add("get", "/metrics", "Metrics for Prometheus", json!({"200": {"description": "OpenMetrics text"}}));
}

fn specification() -> Value {
    let mut api = Paths::new();
    add_generation_routes(&mut api);
    add_pooling_routes(&mut api);
    add_media_routes(&mut api);
    add_model_routes(&mut api);
    add_ollama_routes(&mut api);
    add_utility_routes(&mut api);
    json!({
        "openapi": "3.1.0",
        "info": {"title": "hanzo-engine", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": "."}],
        "security": [{}, {"key": []}],
        "paths": api.paths,
        "components": {
            "schemas": api.schemas.take_definitions(true),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    })
}
