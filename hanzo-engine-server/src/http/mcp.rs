//! An MCP server, on streamable HTTP, that offers the loaded models as the tools `chat` and `embed`.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{ApiError, ChatRequest, EmbeddingsRequest, parse};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::transport::streamable_http_server::session::never::NeverSessionManager;
use rmcp::transport::streamable_http_server::{StreamableHttpServerConfig, StreamableHttpService};
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Map, Value, json};

use super::request_log::RequestLog;
use super::resolve::{GenerationModel, Models};
use super::{AppState, HttpError, State, body, pooling};

const MAX_BYTES: usize = 16 << 20;

/// The route `/mcp`. It keeps no sessions, so a client that goes away leaves nothing behind.
pub(super) fn routes(app: &Arc<AppState>) -> Router<Arc<AppState>> {
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_max_request_body_bytes(MAX_BYTES)
        // The server's own rules for hosts and origins stand in front of it.
        .disable_allowed_hosts()
        .disable_allowed_origins();
    let reserve_memory = from_fn_with_state(Arc::clone(app), reserve_body_memory);
    let app = Arc::clone(app);
    let service = StreamableHttpService::new(
        move || Ok(ModelTools(Arc::clone(&app))),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    Router::new().route_service("/mcp", service).route_layer(reserve_memory)
}

/// Reads a body as the other routes do, so that it counts against the same memory.
async fn reserve_body_memory(
    app: State,
    models: Models,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    let (mut parts, incoming) = request.into_parts();
    let (bytes, mut memory) = body::receive(Request::from_parts(parts.clone(), incoming), &app).await?;
    body::reserve_for_parsing(&bytes, &mut memory)?;
    // The service hands the parts to the tool's call, so the reservation lasts as long as that does.
    parts.extensions.insert(Arc::new(memory));
    parts.extensions.insert(models);
    Ok(next.run(Request::from_parts(parts, bytes.into())).await)
}

struct ModelTools(Arc<AppState>);

impl ServerHandler for ModelTools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("hanzo-engine", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let models = self.0.config.models.list();
        let mut tools = Vec::new();
        let loads_on_demand = self.0.config.on_demand.is_some();
        if loads_on_demand || models.iter().any(|(_, model)| model.kind().generates()) {
            tools.push(chat_tool());
        }
        if loads_on_demand || models.iter().any(|(_, model)| model.kind() == ModelKind::Embedding) {
            tools.push(embed_tool());
        }
        Ok(ListToolsResult::with_all_items(tools))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = request.arguments.unwrap_or_default();
        let models = context.extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<Models>());
        let models = models.ok_or_else(|| ErrorData::internal_error("the call has no HTTP request", None))?;
        let outcome = match &*request.name {
            "chat" => context.ct.run_until_cancelled(self.chat(models, arguments)).await,
            "embed" => context.ct.run_until_cancelled(self.embed(models, arguments)).await,
            other => return Err(ErrorData::invalid_params(format!("there is no tool `{other:.50}`"), None)),
        };
        match outcome {
            Some(Ok(result)) => Ok(result.into()),
            // MCP reports a tool's failure as a result, so that the calling model sees it.
            Some(Err(HttpError(error))) => {
                Ok(CallToolResult::error(vec![ContentBlock::text(error.to_string())]).into())
            }
            None => Err(ErrorData::internal_error("it was cancelled", None)),
        }
    }
}

impl ModelTools {
    /// The arguments are those of `/v1/chat/completions`, with `prompt` as a short way to add a user message.
    async fn chat(
        &self,
        models: &Models,
        mut arguments: Map<String, Value>,
    ) -> Result<CallToolResult, HttpError> {
        if let Some(prompt) = arguments.remove("prompt").filter(|prompt| !prompt.is_null()) {
            let messages = arguments.entry("messages").or_insert(json!([])).as_array_mut();
            let messages = messages.ok_or_else(|| ApiError::invalid("messages", "it must be a list"))?;
            messages.push(json!({"role": "user", "content": prompt}));
        }
        let app = &self.0;
        let mut request: ChatRequest = parse(Value::Object(arguments).to_string().as_bytes())?;
        let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
        if is_adapter {
            request = request.with_default_adapter(&name);
        }
        let _slots = app.admission.admit_sequences(request.answers()?)?;
        let mut log = RequestLog::start(name);
        let response = model.send_chat_request(app.with_host_options(request).to_chat()?).await?;
        app.metrics.record(&response.usage);
        log.generated(&response.usage);
        let texts = response.choices.into_iter().map(|choice| choice.message.content.unwrap_or_default());
        Ok(CallToolResult::success(texts.map(ContentBlock::text).collect()))
    }

    async fn embed(
        &self,
        models: &Models,
        arguments: Map<String, Value>,
    ) -> Result<CallToolResult, HttpError> {
        let request: EmbeddingsRequest = parse(Value::Object(arguments).to_string().as_bytes())?;
        let mut memory = self.0.admission.new_reservation()?;
        let response = json!(pooling::embed(&self.0, models, request, &mut memory).await?);
        let vectors =
            response["data"].as_array().into_iter().flatten().map(|entry| entry["embedding"].clone());
        Ok(CallToolResult::structured(json!({"embeddings": Value::from_iter(vectors)})))
    }
}

fn chat_tool() -> Tool {
    let message = json!({"role": {"enum": ["system", "user", "assistant"]}, "content": {"type": "string"}});
    let properties = json!({
        "prompt": {"type": "string", "description": "What to ask"},
        "messages": {
            "type": "array",
            "description": "The conversation so far",
            "items": {"type": "object", "properties": message, "required": ["role", "content"]},
        },
        "max_tokens": {"type": "integer", "minimum": 1},
        "temperature": {"type": "number", "minimum": 0, "maximum": 2},
    });
    tool("chat", "Asks a local language model, and returns its answer", properties, &[])
}

fn embed_tool() -> Tool {
    let properties = json!({"input": {"type": "array", "items": {"type": "string"}}});
    tool("embed", "Turns each text into a vector", properties, &["input"])
        .with_annotations(ToolAnnotations::new().read_only(true))
}

fn tool(name: &'static str, description: &'static str, mut properties: Value, required: &[&str]) -> Tool {
    properties["model"] = json!({"type": "string", "description": "By default, the first that suits"});
    let mut schema = Map::new();
    schema.insert("type".into(), json!("object"));
    schema.insert("properties".into(), properties);
    schema.insert("required".into(), json!(required));
    Tool::new(name, description, schema)
}
