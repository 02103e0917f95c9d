//! Finds notes with an embedder, picks the best with a reranker, and answers from it.

use hanzo_engine::{EmbeddingModelBuilder, EmbeddingRequest, IsqType, TextModelBuilder};

const NOTES: [&str; 5] = [
    "The ferry to the island leaves at 7:40 on weekdays.",
    "On Sundays the only ferry leaves at 11:15.",
    "The island's bakery is closed on Sundays.",
    "Bicycles travel free on the ferry.",
    "The lighthouse was built in 1871.",
];

#[tokio::main]
async fn main() -> hanzo_engine::Result<()> {
    let question = std::env::args().nth(1).unwrap_or("When does the boat go on a Sunday?".into());
    let embedder = EmbeddingModelBuilder::new("sentence-transformers/all-MiniLM-L6-v2").build().await?;
    let reranker = EmbeddingModelBuilder::new("cross-encoder/ms-marco-MiniLM-L6-v2").build().await?;
    let writer =
        TextModelBuilder::new("HuggingFaceTB/SmolLM2-1.7B-Instruct").with_isq(IsqType::Q8_0).build().await?;

    let notes = EmbeddingRequest::builder().add_prompts(NOTES).with_prompt_name("document");
    let query = EmbeddingRequest::builder().add_prompt(&question).with_prompt_name("query");
    let (vectors, query) =
        (embedder.generate_embeddings(notes).await?, embedder.generate_embeddings(query).await?);
    let likeness = |vector: &Vec<f32>| vector.iter().zip(&query[0]).map(|(a, b)| a * b).sum::<f32>();
    let mut found: Vec<_> = vectors.iter().map(likeness).zip(NOTES).collect();
    found.sort_by(|a, b| b.0.total_cmp(&a.0));

    let ranked = reranker.rerank(&question, found.iter().take(3).map(|(_, note)| note)).await?;
    let (_, best) = found[ranked[0].index];
    println!("Note: {best}");
    println!("{}", writer.chat(format!("{best}\n\nAnswer from that note: {question}")).await?);
    Ok(())
}
