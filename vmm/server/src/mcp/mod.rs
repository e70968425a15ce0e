//! Sandboxes as tools for an agent, over the Model Context Protocol on standard input and output.
//!
//! The sandboxes belong to this process, and end with it.

mod session;
mod tools;
mod transcript;

use std::io;
use std::sync::Arc;

use calve_sandbox::Builder;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};

use self::session::Session;
use crate::error::{During, Error};

const INSTRUCTIONS: &str = "These tools act on a private Linux virtual machine, and not on the user's \
    computer. It lasts for this session. Take a checkpoint before a risky step and roll back to undo \
    it, or fork the machine to try several things side by side.";

struct Handler(Arc<Session>);

/// Serves one client until it closes standard input. The first sandbox comes from `builder`, when
/// a tool first needs it. With its forks, there are at most `max_sandboxes`.
pub fn serve(builder: Builder, max_sandboxes: usize) -> Result<(), Error> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.during(|| "start a runtime")?;
    let session = Arc::new(Session::new(builder, max_sandboxes));
    let served = runtime.block_on(async {
        let service = Handler(session.clone()).serve(rmcp::transport::stdio()).await;
        service.map_err(io::Error::other)?.waiting().await.map_err(io::Error::other)
    });
    session.close();
    runtime.shutdown_background();
    served.map(drop).during(|| "serve the MCP client")
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("calve", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(tools::describe()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (session, name) = (self.0.clone(), request.name.clone());
        let called = tokio::task::spawn_blocking(move || {
            let arguments = request.arguments.unwrap_or_default().into();
            tools::call(&session, &request.name, arguments, &|| context.ct.is_cancelled())
        });
        match called.await.map_err(|error| ErrorData::internal_error(error.to_string(), None))? {
            Some(Ok(result)) => Ok(result.into()),
            // The model reads this, and can do better.
            Some(Err(fault)) => {
                Ok(CallToolResult::error(vec![ContentBlock::text(fault.message)]).into())
            }
            None => Err(ErrorData::invalid_params(format!("there is no tool {name:?}"), None)),
        }
    }
}
