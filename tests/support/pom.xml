<?xml version="1.0" encoding="UTF-8"?>
<!-- DJL's Python engine, which also holds djl_python. The tests resolve it into a cache. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>djl-llm-handlers</groupId>
  <artifactId>test-engine</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>ai.djl.python</groupId>
      <artifactId>python</artifactId>
      <version>0.34.0</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>2.0.17</version>
    </dependency>
  </dependencies>
</project>
