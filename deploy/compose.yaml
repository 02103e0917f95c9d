# docker compose -f deploy/compose.yaml up
services:
  engine:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: hanzo-engine
    command: ["serve", "-m", "${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}", "--port", "8000", "--ui"]
    # Set HANZO_ENGINE_API_KEY before you let other machines in.
    ports: ["127.0.0.1:8000:8000"]
    environment: [HF_TOKEN, HANZO_ENGINE_API_KEY]
    volumes: ["models:/root/.cache/huggingface"]
    restart: unless-stopped
    stop_grace_period: 2m

volumes:
  models:
