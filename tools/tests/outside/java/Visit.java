package outside;

import java.io.Reader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Visit TOPIC FILE...: with each properties file, writes a record and reads it back. Prints ok, or what went wrong. */
public final class Visit {
  private Visit() {}

  public static void main(String[] arguments) throws Exception {
    for (String file : List.of(arguments).subList(1, arguments.length)) {
      Properties settings = new Properties();
      try (Reader reader = Files.newBufferedReader(Path.of(file))) {
        settings.load(reader);
      }
      try {
        System.out.println(visit(arguments[0], file, settings));
      } catch (ExecutionException | KafkaException failure) {
        Throwable cause = failure;
        while (cause.getCause() != null && !cause.getClass().getName().contains(".errors.")) {
          cause = cause.getCause();
        }
        System.out.println(cause.getClass().getSimpleName());
      }
    }
  }

  private static String visit(String topic, String value, Properties settings) throws Exception {
    RecordMetadata written;
    try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
      written = producer.send(new ProducerRecord<>(topic, value)).get();
    }
    try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
      TopicPartition partition = new TopicPartition(topic, written.partition());
      consumer.assign(List.of(partition));
      consumer.seek(partition, written.offset());
      String read = consumer.poll(Duration.ofSeconds(60)).iterator().next().value();
      return read.equals(value) ? "ok" : "read " + read;
    }
  }
}
