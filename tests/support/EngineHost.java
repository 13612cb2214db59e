import ai.djl.inference.Predictor;
import ai.djl.inference.streaming.ChunkedBytesSupplier;
import ai.djl.modality.Input;
import ai.djl.modality.Output;
import ai.djl.repository.zoo.Criteria;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Paths;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.TimeUnit;

/** Passes loopback HTTP to the Predictor of DJL's Python engine. Usage: MODEL_DIRECTORY PORT [KEY=VALUE]... */
public class EngineHost {
    static class Job {
        final Input input = new Input();
        final CompletableFuture<Output> output = new CompletableFuture<>();
    }

    static final BlockingQueue<Job> JOBS = new LinkedBlockingQueue<>();

    public static void main(String[] args) throws Exception {
        var criteria = Criteria.builder().setTypes(Input.class, Output.class);
        criteria.optEngine("Python").optModelPath(Paths.get(args[0]));
        for (int i = 2; i < args.length; ++i) {
            String[] option = args[i].split("=", 2);
            criteria.optOption(option[0], option[1]);
        }
        var model = criteria.build().loadModel();
        var predictor = model.newPredictor();

        var address = new InetSocketAddress(InetAddress.getByName("127.0.0.1"), Integer.parseInt(args[1]));
        HttpServer server = HttpServer.create(address, 256);
        server.setExecutor(Executors.newCachedThreadPool());
        server.createContext("/ping", exchange -> exchange.sendResponseHeaders(200, -1));
        server.createContext("/invocations", EngineHost::invoke);
        server.start();
        predictForever(predictor, Integer.parseInt(model.getProperty("batch_size", "1")));
    }

    static void predictForever(Predictor<Input, Output> predictor, int batchSize) throws InterruptedException {
        while (true) {
            List<Job> batch = new ArrayList<>(List.of(JOBS.take()));
            for (Job next; batch.size() < batchSize && (next = JOBS.poll(100, TimeUnit.MILLISECONDS)) != null; ) {
                batch.add(next);
            }
            try {
                List<Input> inputs = new ArrayList<>();
                batch.forEach(job -> inputs.add(job.input));
                var outputs = predictor.batchPredict(inputs).iterator();
                batch.forEach(job -> job.output.complete(outputs.next()));
            } catch (Exception error) {
                batch.forEach(job -> job.output.completeExceptionally(error));
            }
        }
    }

    static void invoke(HttpExchange exchange) throws IOException {
        try {
            Job job = new Job();
            exchange.getRequestHeaders().forEach((name, values) -> job.input.addProperty(name, values.get(0)));
            String function = exchange.getRequestURI().getQuery(); // the one to call, as for adapters
            byte[] body = exchange.getRequestBody().readAllBytes();
            if (function != null) {
                job.input.addProperty("handler", function);
            }
            if (function == null || body.length > 0) { // DJL's call for an adapter that it found has no content
                job.input.add("data", body);
            }
            JOBS.add(job);
            reply(exchange, job.output.get());
        } catch (Exception error) {
            error.printStackTrace();
            if (exchange.getResponseCode() < 0) { // the engine throws while it restarts a worker
                exchange.sendResponseHeaders(500, -1);
            }
        } finally {
            exchange.close();
        }
    }

    static void reply(HttpExchange exchange, Output output) throws Exception {
        var chunks = output.getData() instanceof ChunkedBytesSupplier ? (ChunkedBytesSupplier) output.getData() : null;
        // The status and the headers are final only once the first chunk is in.
        byte[] first = chunks == null ? output.getData().getAsBytes() : chunks.nextChunk(2, TimeUnit.MINUTES);
        output.getProperties().forEach(exchange.getResponseHeaders()::set);
        exchange.getResponseHeaders().set("Connection", "close"); // said, so that no client reuses it
        exchange.sendResponseHeaders(output.getCode(), 0);
        OutputStream body = exchange.getResponseBody();
        body.write(first);
        while (chunks != null && chunks.hasNext()) {
            body.flush();
            body.write(chunks.nextChunk(2, TimeUnit.MINUTES));
        }
    }
}
