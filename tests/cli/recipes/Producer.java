// Fills queues of each of Curator's kinds under a path, and takes one item under a lock, which it keeps until it is killed.

import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.queue.*;
import org.apache.curator.framework.state.ConnectionState;
import org.apache.curator.retry.RetryOneTime;

public class Producer {
    static class Latin1 implements QueueSerializer<String> {
        public byte[] serialize(String item) { return item.getBytes(StandardCharsets.ISO_8859_1); }
        public String deserialize(byte[] bytes) { return new String(bytes, StandardCharsets.ISO_8859_1); }
    }

    static class Stuck implements QueueConsumer<String> {
        public void consumeMessage(String item) throws Exception {
            System.out.println("has " + item);
            Thread.sleep(Long.MAX_VALUE);
        }
        public void stateChanged(CuratorFramework client, ConnectionState state) {}
    }

    public static void main(String[] args) throws Exception {
        var client = CuratorFrameworkFactory.builder().connectString(args[0]).ensembleTracker(false).retryPolicy(new RetryOneTime(100)).build();
        client.start();
        java.util.function.Function<String, QueueBuilder<String>> at =
            name -> QueueBuilder.builder(client, null, new Latin1(), args[1] + "/" + name).putInBackground(false);

        var plain = at.apply("plain").buildQueue();
        plain.start();
        plain.put("locked");
        var more = List.of("a", "\u0000\u00ff").iterator();
        QueueBuilder.builder(client, new Stuck(), new Latin1(), args[1] + "/plain").lockPath(args[1] + "/locks").buildQueue().start();
        while (client.getChildren().forPath(args[1] + "/locks").isEmpty()) Thread.sleep(10);
        plain.putMulti(() -> more.hasNext() ? more.next() : null);

        var priority = at.apply("priority").buildPriorityQueue(0);
        priority.start();
        for (int level : new int[] {20, 10, 0, -3}) priority.put("p" + level, level);
        var delay = at.apply("delay").buildDelayQueue();
        delay.start();
        delay.put("later", 4_000_000_000_000L);
        var ids = at.apply("id").buildIdQueue();
        ids.start();
        ids.put("with an id", "order-7");
        new SimpleDistributedQueue(client, args[1] + "/simple").offer("simple".getBytes());
        System.out.println("filled");
        Thread.sleep(Long.MAX_VALUE);
    }
}
