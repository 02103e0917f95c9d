//! The models as the tools of an MCP server, on streamable HTTP.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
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

use super::{AppState, HttpError, State, body, read};

const MAX_BYTES: usize = 16 << 20;

/// It keeps no sessions, so a client that goes away leaves nothing behind.
pub(super) fn routes(app: &Arc<AppState>) -> Router<Arc<AppState>> {
    let config = StreamableHttpServerConfig::default()
        .with_legacy_session_mode(false)
        .with_max_request_body_bytes(MAX_BYTES)
        // The server's own rules for hosts and origins stand in front of it.
        .disable_allowed_hosts()
        .disable_allowed_origins();
    let counting = from_fn_with_state(Arc::clone(app), count_body);
    let app = Arc::clone(app);
    let service = StreamableHttpService::new(
        move || Ok(Tools(Arc::clone(&app))),
        Arc::new(NeverSessionManager::default()),
        config,
    );
    Router::new().route_service("/mcp", service).route_layer(counting)
}

/// Reads a body as the other routes do, so that it counts against the same memory.
async fn count_body(app: State, request: Request, next: Next) -> Result<Response, HttpError> {
    let (mut parts, incoming) = request.into_parts();
    let (bytes, mut share) = body::receive(Request::from_parts(parts.clone(), incoming), &app).await?;
    body::reserve_for_parsing(&bytes, &mut share, &app)?;
    // The service hands the parts to the tool's call, so the share lasts as long as that does.
    parts.extensions.insert(Arc::new(share));
    Ok(next.run(Request::from_parts(parts, bytes.into())).await)
}

struct Tools(Arc<AppState>);

impl ServerHandler for Tools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("hanzo-engine", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let models = self.0.options.models.list();
        let has = |suits: fn(ModelKind) -> bool| models.iter().any(|(_, model)| suits(model.kind()));
        let tools = [
            has(ModelKind::generates).then(chat_tool),
            has(|kind| kind == ModelKind::Embedding).then(embed_tool),
        ];
        Ok(ListToolsResult::with_all_items(tools.into_iter().flatten().collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let arguments = request.arguments.unwrap_or_default();
        let outcome = match &*request.name {
            "chat" => context.ct.run_until_cancelled(self.chat(arguments)).await,
            "embed" => context.ct.run_until_cancelled(self.embed(arguments)).await,
            other => return Err(ErrorData::invalid_params(format!("there is no tool `{other:.50}`"), None)),
        };
        let outcome = outcome.ok_or_else(|| ErrorData::internal_error("it was cancelled", None))?;
        Ok(outcome
            .unwrap_or_else(|HttpError(error)| {
                CallToolResult::error(vec![ContentBlock::text(error.to_string())])
            })
            .into())
    }
}

impl Tools {
    async fn chat(&self, mut arguments: Map<String, Value>) -> Result<CallToolResult, HttpError> {
        if let Some(prompt) = arguments.remove("prompt").filter(|prompt| !prompt.is_null()) {
            let messages = arguments.entry("messages").or_insert(json!([])).as_array_mut();
            let messages = messages.ok_or_else(|| ApiError::invalid("messages", "it must be a list"))?;
            messages.push(json!({"role": "user", "content": prompt}));
        }
        let (app, request): (_, ChatRequest) = (&self.0, parse(json!(arguments).to_string().as_bytes())?);
        let (name, model, is_adapter) = app.generator(request.model())?;
        let request = if is_adapter { request.with_default_adapter(&name) } else { request };
        let _place = app.admission.admit_answers(request.answers()?)?;
        let request =
            request.with_media_access(app.options.media.clone()).with_toolbox(app.options.toolbox.clone());
        let response = model.send_chat_request(request.to_chat()?).await?;
        app.record(&name, &response.usage);
        let texts = response.choices.into_iter().map(|choice| choice.message.content.unwrap_or_default());
        Ok(CallToolResult::success(texts.map(ContentBlock::text).collect()))
    }

    async fn embed(&self, arguments: Map<String, Value>) -> Result<CallToolResult, HttpError> {
        let request: EmbeddingsRequest = parse(json!(arguments).to_string().as_bytes())?;
        let mut share = self.0.admission.empty_share()?;
        let response = json!(read::embed(&self.0, request, &mut share).await?);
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
    let schema = [("type", json!("object")), ("properties", properties), ("required", json!(required))];
    Tool::new(name, description, Map::from_iter(schema.map(|(key, value)| (key.to_owned(), value))))
}
